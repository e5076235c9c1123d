"""The run folder, and the models that its stages share."""
