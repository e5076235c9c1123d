"""Each op as a plain PyTorch reference, with the tuned versions that are tested against it."""
