"""What is tried before step 1, on the model and the data in hand, so that the run need not assume it."""
