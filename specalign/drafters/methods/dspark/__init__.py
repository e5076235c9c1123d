"""DSpark, DFlash and DFlash 2: one pass over the target's hidden states drafts a whole block of tokens."""
