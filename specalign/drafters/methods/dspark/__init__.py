"""DSpark and DFlash: one pass over the target's features drafts a whole block."""
