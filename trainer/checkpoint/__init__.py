"""Checkpoints. docs/checkpoint-format.md describes the format."""
