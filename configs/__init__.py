"""What was asked for. Nothing here imports torch."""
