"""Defines the report, draws its conclusions, and renders it for the terminal and as a web page."""
