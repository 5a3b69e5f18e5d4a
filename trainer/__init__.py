"""What one rank does. Read loop.py first, then step.py."""
