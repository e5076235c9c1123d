"""Defines how a manifest names a model. Nothing here imports torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelIdentity:
    """Records where a model came from, with a fingerprint by which it is recognised after a move."""

    model: str  # a Hub id or a folder
    revision: str | None  # the commit, for a model from the Hub
    fingerprint: str  # `ModelSource.fingerprint`
