"""Defines what the command line and `specalign.run` hand to the pipeline."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from specalign.config.remembered import Preset
from specalign.config.schema import Config


@dataclass(frozen=True)
class Command:
    """Holds one command's config, and where its values came from."""

    config: Config
    preset: Preset | None = None
    overrides: Sequence[str] = ()  # its `key=value` arguments, for suggesting the next command
    # The dotted keys that the user has set: in the arguments, in a file of their own, or by naming a preset.
    given_keys: frozenset[str] = frozenset()
    started: float = field(default_factory=time.time)  # a budget counts from here
