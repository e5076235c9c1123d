"""Serving engines: which drafters each one runs, how it is started, and how to generate and measure in it."""
