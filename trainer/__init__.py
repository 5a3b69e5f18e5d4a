"""What one rank does. Read run/config_loop.py first, then step/stepper.py."""
