"""Builds the corpus from the target's answers."""
