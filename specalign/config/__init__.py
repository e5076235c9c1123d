"""The typed config, and the settings that a run folder remembers. Nothing here imports torch."""
