"""Turns the drafter names and the draft shape that a user gave into proposers."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from specalign.decoding.lookup import LookupProposer
from specalign.decoding.proposer import Proposer
from specalign.decoding.shapes import AUTO, DraftShape
from specalign.drafters.first_layers import FirstLayersProposer
from specalign.drafters.method import DraftModelMethod
from specalign.drafters.registry import get_method, method_names
from specalign.drafters.ssd.proposer import SSDProposer
from specalign.drafters.stored import StoredDrafter
from specalign.target.placement import Placement
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource
from specalign.utils.errors import require

log = logging.getLogger(__name__)

LOOKUP = "lookup"
NameOrPath = str | os.PathLike[str]

_DEFAULT_SSD_SHAPE = DraftShape.chain(3)


@dataclass(frozen=True)
class SSDSettings:
    """Configures speculative speculative decoding (SSD), in which the draft model runs in a second process."""

    placement: Placement  # of the draft model
    fan_out: int  # how many outcomes of a verification get a draft prepared in advance
    damping: float  # scales the probability of a sampled draft's likeliest tokens; see `OutcomeCache`

    def __post_init__(self) -> None:
        is_count = isinstance(self.fan_out, int) and self.fan_out >= 1
        require(is_count, f"ssd_fan_out must be a whole number of 1 or more, not {self.fan_out}.")
        require(0 < self.damping <= 1, f"ssd_damping must be above 0 and at most 1, not {self.damping}.")


@dataclass(frozen=True)
class _LookupDrafter:
    """Stands for the name `lookup`, which drafts by matching n-grams in the sequence."""

    def load(self, target: ModelRunner) -> Proposer:
        return LookupProposer()


@dataclass(frozen=True)
class _FirstLayersDrafter:
    """Stands for the name `layers:N`, which drafts with the target's first N layers."""

    num_layers: int

    def load(self, target: ModelRunner) -> Proposer:
        return FirstLayersProposer(target, self.num_layers)


@dataclass(frozen=True)
class _ShippedDrafter:
    """Stands for the name of a method whose drafter the target ships with."""

    method: str

    def load(self, target: ModelRunner) -> Proposer:
        return get_method(self.method).load_proposer(target.source.folder, target)


_Drafter = StoredDrafter | _LookupDrafter | _FirstLayersDrafter | _ShippedDrafter


class DrafterSet:
    """Holds a decoder's drafters and their draft shape. The constructor checks them, and only `load` reads weights."""

    def __init__(
        self,
        given: NameOrPath | Sequence[NameOrPath] | None,
        shape: int | str | None,
        target: ModelSource,
        ssd: SSDSettings | None,
    ) -> None:
        self._ssd = ssd
        self.names = _distinct_names(given)

        default_shape = _DEFAULT_SSD_SHAPE if ssd else AUTO
        self.shape = default_shape if shape is None else DraftShape.parse(shape)

        if len(self.names) > 1:
            require(
                self.shape.is_adaptive,
                f"Only the adaptive draft policy chooses among several drafters, so they cannot take {self.shape}. "
                "Give one drafter, or leave draft_shape unset and SSD off.",
            )
            # Beside other drafters, lookup is run by the draft policy and needs no proposer.
            if LOOKUP in self.names:
                self.names.remove(LOOKUP)
                self.shape = DraftShape.parse("auto+lookup")

        self._drafters = [_find_drafter(name, target) for name in self.names]
        if ssd:
            self._check_ssd()

    def load(self, target: ModelRunner) -> list[Proposer]:
        """Loads each drafter's weights, and returns the proposers in the order of `names`."""
        if self._ssd:
            proposers = [self._start_ssd(target, self._ssd)]
        else:
            proposers = [drafter.load(target) for drafter in self._drafters]

        if proposers:
            max_depth = proposers[0].max_depth
            if self.shape.at_most(max_depth) != self.shape:
                log.warning("This drafter reaches %d tokens ahead, so %s is cut to that.", max_depth, self.shape)
        return proposers

    def _check_ssd(self) -> None:
        require(
            len(self._drafters) == 1 and _is_draft_model(self._drafters[0]),
            "SSD needs one drafter, and a language model of its own: the others wait for the target's hidden states.",
        )
        require(self.shape.has_constant_size and not self.shape.is_tree, f"SSD drafts a fixed chain, not {self.shape}.")

    def _start_ssd(self, target: ModelRunner, ssd: SSDSettings) -> Proposer:
        """Starts the draft model in a second process. `_check_ssd` has established what is asserted here."""
        (drafter,) = self._drafters
        assert isinstance(drafter, StoredDrafter)
        method = get_method(drafter.method)
        assert isinstance(method, DraftModelMethod)

        drafter.warn_if_trained_for_another(target.source)
        return SSDProposer(
            method,
            drafter.folder,
            target,
            placement=ssd.placement,
            depth=self.shape.depth,
            num_outcomes=ssd.fan_out,
            damping=ssd.damping,
        )


def _distinct_names(given: NameOrPath | Sequence[NameOrPath] | None) -> list[str]:
    """Returns the user's drafter argument as a list of strings, in order and without repeats."""
    if isinstance(given, str | os.PathLike):
        return [os.fspath(given)]
    if not given:
        return []

    require(
        isinstance(given, Sequence) and all(isinstance(name, str | os.PathLike) for name in given),
        f"A drafter is a folder, a Hub id, 'lookup' or 'layers:N', or a list of those, not {given!r}.",
    )
    return list(dict.fromkeys(os.fspath(name) for name in given))


def _find_drafter(name: str, target: ModelSource) -> _Drafter:
    """Resolves `lookup`, `layers:N`, the name of a drafter that the target ships with, a folder or a Hub id."""
    if name == LOOKUP:
        return _LookupDrafter()
    if name.startswith("layers:"):
        return _parse_first_layers(name, target)
    if name in method_names() and get_method(name).starts_trained and not Path(name).is_dir():
        return _ShippedDrafter(name)
    return StoredDrafter.find(name)


def _parse_first_layers(name: str, target: ModelSource) -> _FirstLayersDrafter:
    match = re.fullmatch(r"layers:([0-9]+)", name)
    num_layers = int(match[1]) if match else 0

    num_target_layers = target.text_config.num_hidden_layers
    require(
        0 < num_layers < num_target_layers,
        f"{name} must be layers:N with N from 1 to {num_target_layers - 1}, for {target.name}.",
    )
    return _FirstLayersDrafter(num_layers)


def _is_draft_model(drafter: _Drafter) -> bool:
    return isinstance(drafter, StoredDrafter) and isinstance(get_method(drafter.method), DraftModelMethod)
