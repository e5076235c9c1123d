"""The run folder: the models that its stages share, its locks, and the checks on whether its work can be reused."""
