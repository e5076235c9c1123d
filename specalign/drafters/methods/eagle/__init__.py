"""EAGLE-3 and EAGLE-1: one decoder layer drafts from the target's hidden states."""
