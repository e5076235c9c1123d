"""Residual heads that each guess one later token from the target's last state."""
