"""The built-in tasks for images and video."""
