"""Medusa: several heads each predict one later token from the target's final hidden state."""
