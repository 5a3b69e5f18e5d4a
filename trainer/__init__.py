"""What one rank does. Read run/loop.py first, then step/stepper.py."""
