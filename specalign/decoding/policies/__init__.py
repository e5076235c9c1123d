"""Draft policies, which choose what is drafted and verified in each round.

`base.py` defines the interface, `fixed.py` and `adaptive.py` implement it, and `choice.py` picks one.
The other modules are parts of the adaptive policy, and the docstring of `adaptive.py` says where each fits.
"""
