"""Reads prompts from files and Hub data sets."""
