"""Layers, losses and proposers that several methods share."""
