"""Flattens nested settings and metrics."""

from typing import Any


def flatten(values: dict[str, Any], separator: str = ".") -> dict[str, Any]:
    """Joins the keys of nested dicts, so that `{"train": {"lr": 1}}` becomes `{"train.lr": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            for inner_key, leaf in flatten(value, separator).items():
                flat[f"{key}{separator}{inner_key}"] = leaf
        else:
            flat[key] = value
    return flat
