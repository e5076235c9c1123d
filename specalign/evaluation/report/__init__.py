"""Renders a report for the terminal and as a web page."""
