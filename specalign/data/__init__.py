"""Reads prompts, stores the corpus of the target's answers, and builds training batches from it."""
