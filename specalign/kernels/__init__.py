"""Each op as a plain PyTorch reference, with the Triton and C versions that are tested against it."""
