"""Measures drafters against plain decoding, audits their output, and builds the report."""
