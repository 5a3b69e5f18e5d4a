"""The base classes for tasks whose model comes from transformers."""
