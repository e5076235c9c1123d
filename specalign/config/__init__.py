"""The typed config, the table of stages, and the settings that a run folder remembers. Nothing here imports torch."""
