"""The built-in task for speech."""
