"""Timing, metrics and the report."""
