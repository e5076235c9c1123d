"""Prompts, the corpus of the target's answers, and training batches."""
