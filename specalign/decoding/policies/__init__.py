"""Policies that choose what to draft in each round."""
