"""State the global batch, and every machine takes the same optimizer step."""
