"""Pretrained models: loading, LoRA, 4 bits, attention, generation and the quirks of families. It knows no task."""
