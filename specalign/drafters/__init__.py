"""Drafters: the `Method` interface, the methods that implement it, and the formats in which drafters are stored.

Start with method.py. docs/adding-a-drafter.md shows a whole small method.
"""
