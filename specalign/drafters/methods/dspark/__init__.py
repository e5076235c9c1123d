"""DSpark and DFlash: one pass over the target's hidden states drafts a whole block of tokens."""
