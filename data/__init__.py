"""Which examples go where. No models, no collectives."""
