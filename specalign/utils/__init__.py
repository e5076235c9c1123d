"""Small helpers for files, errors, signals and locks. Nothing here knows about models or drafters."""
