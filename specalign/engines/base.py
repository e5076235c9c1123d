"""The base class of every serving engine.

The config is built without torch and needs the engines' names, so neither this module nor a subclass may import torch.
"""

import shlex
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from specalign.decoding.shapes import DraftShape
from specalign.engines.aux_states import AuxStates
from specalign.engines.connection import Connection
from specalign.engines.support import Supported


@dataclass(frozen=True)
class Launch:
    """Holds everything that a serve command is built from."""

    target: str  # a model id or a path
    revision: str | None  # of the target
    drafter: str  # the path that the engine loads
    support: Supported  # how the engine runs this drafter
    shape: DraftShape

    @property
    def revision_flag(self) -> list[str]:
        return ["--revision", self.revision] if self.revision else []


@dataclass(frozen=True)
class EngineAnswer:
    """Holds one answer from an engine, with the engine's counts and times for it."""

    token_ids: list[int]
    num_rounds: int  # forward passes of the target after the prefill
    num_drafted: int  # a tree counts as its depth, not as its number of nodes
    num_accepted: int
    prefill_seconds: float
    decode_seconds: float


class Engine(ABC):
    """Says what a serving engine supports, how it is started with a drafter, and how its counters are read."""

    # The value of `serve`. The engine's /v1/models gives the same name as `owned_by`.
    name: ClassVar[str]
    # The name in messages and model cards.
    title: ClassVar[str]
    # The targets whose aux hidden states the engine can give to a drafter.
    aux_states: ClassVar[AuxStates]

    # For the model card: tips for serving, the metric that shows acceptance, and how far the command has been tested.
    advice: ClassVar[tuple[str, ...]]
    acceptance_metric: ClassVar[str]
    tested_with: ClassVar[str]

    @abstractmethod
    def serve_arguments(self, launch: Launch) -> list[str]:
        """Returns the program and the arguments that serve the target with the drafter."""

    @abstractmethod
    def measure(self, connection: Connection, request: dict[str, Any], shape: DraftShape) -> EngineAnswer:
        """Sends one request, bypassing the prefix cache, and reads the engine's counts and times for it.

        `request` is the body of an OpenAI-style completion. `shape` is the draft shape that the server was started
        with, which no engine's reply gives.
        """

    def command(self, launch: Launch) -> str:
        """Returns the serve command, quoted for a shell."""
        return shlex.join([*self.serve_arguments(launch), *launch.support.flags])


def caching_advice(no_chunked_prefill: str, no_prefix_cache: str) -> str:
    """Returns the model card's advice on chunked prefill and prefix caching, given the flags that turn them off."""
    return (
        "Chunked prefill and prefix caching are on by default, and specalign's decoder has neither. If acceptance "
        f"falls on long or repeated prompts, compare with `{no_chunked_prefill}` and `{no_prefix_cache}`."
    )


def with_cache_salt(request: dict[str, Any]) -> dict[str, Any]:
    """Adds a random `cache_salt`, so that a prefix cached by an earlier evaluation cannot shorten the prefill."""
    return request | {"cache_salt": uuid.uuid4().hex}
