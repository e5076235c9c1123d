"""Builds the corpus from the target's answers, which are generated locally or by a server. Start at `builder.py`."""
