"""Speculative speculative decoding: a draft model that drafts ahead in its own process."""
