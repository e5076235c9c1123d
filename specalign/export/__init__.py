"""Writes, checks and publishes a drafter for serving."""
