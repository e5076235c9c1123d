"""Chooses the transformers class that builds a model."""

from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from specalign.target.layer_kinds import is_causal_lm


def auto_class(config: Any) -> Any:
    """A vision wrapper with no class for text alone is built whole, and is then given only text."""
    return AutoModelForCausalLM if is_causal_lm(config) else AutoModelForImageTextToText
