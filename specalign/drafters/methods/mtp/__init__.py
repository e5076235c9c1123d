"""The multi-token-prediction head that a target ships with. `method.py` explains it."""
