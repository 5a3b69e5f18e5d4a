"""A run from start to end. Read config_loop.py first."""
