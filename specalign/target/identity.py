"""How a manifest names a model. Nothing here imports torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelIdentity:
    model: str  # a Hub id or a folder
    revision: str | None  # the commit, for a model from the Hub
    fingerprint: str  # `ModelSource.fingerprint`
