"""Distillation: a small draft model learns the target's distribution through a LoRA adapter."""
