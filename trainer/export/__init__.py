"""From a checkpoint to a folder that loads without samestep."""
