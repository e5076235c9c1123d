"""One folder a method; registry.py says what a folder holds."""
