"""One folder for each method. `registry.py` finds them by name."""
