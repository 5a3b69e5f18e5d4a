"""The built-in tasks for text."""
