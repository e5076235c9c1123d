"""A small language model, aligned to the target with LoRA."""
