"""One exact optimizer step, on any number of ranks. Nothing here knows a config, a file or a log."""
