"""Trains a drafter of any method: the loop, optimisers, checkpoints and tracking."""
