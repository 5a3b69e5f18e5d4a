"""The built-in tasks for speech and other sound."""
