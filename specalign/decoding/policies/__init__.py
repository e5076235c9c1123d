"""Draft policies, which choose what is drafted and verified in each round.

`base.py` defines the interface, and `fixed.py` and `adaptive.py` implement it. The other modules are parts of the
adaptive policy, and the docstring of `adaptive.py` says where each fits.
"""
