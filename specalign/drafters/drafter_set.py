"""The drafters that a user named, and their shape. Making one checks them, and reads no weights."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from specalign.decoding.draft import Proposer
from specalign.decoding.lookup import LookupProposer
from specalign.decoding.shapes import AUTO, DraftShape
from specalign.drafters.first_layers import FirstLayersProposer
from specalign.drafters.method import DraftModelMethod
from specalign.drafters.registry import get_method
from specalign.drafters.ssd.proposer import SSDProposer
from specalign.drafters.stored import StoredDrafter
from specalign.target.loading import Placement
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource
from specalign.utils.errors import require

log = logging.getLogger(__name__)

LOOKUP = "lookup"
NameOrPath = str | os.PathLike[str]

_SSD_SHAPE = DraftShape.chain(3)


@dataclass(frozen=True)
class SSDSettings:
    placement: Placement
    fan_out: int
    damping: float

    def __post_init__(self) -> None:
        is_count = isinstance(self.fan_out, int) and self.fan_out >= 1
        require(is_count, f"ssd_fan_out must be a whole number of 1 or more, not {self.fan_out}.")
        require(0 < self.damping <= 1, f"ssd_damping must be above 0 and at most 1, not {self.damping}.")


class DrafterSet:
    def __init__(
        self,
        given: NameOrPath | Sequence[NameOrPath] | None,
        shape: int | str | None,
        target: ModelSource,
        ssd: SSDSettings | None,
    ) -> None:
        listed = [given] if isinstance(given, str | os.PathLike) else given or []
        require(
            isinstance(listed, Sequence) and all(isinstance(name, str | os.PathLike) for name in listed),
            f"A drafter is a folder, a Hub id, 'lookup' or 'layers:N', or a list of those, not {given!r}.",
        )
        names = list(dict.fromkeys(os.fspath(name) for name in listed))
        self.shape = (_SSD_SHAPE if ssd else AUTO) if shape is None else DraftShape.parse(shape)
        require(
            len(names) < 2 or self.shape.is_adaptive,
            f"Only the scheduler chooses among several drafters, so they cannot take {self.shape}. Give one drafter, "
            "or leave draft_shape unset and SSD off.",
        )
        if len(names) > 1 and LOOKUP in names:
            names, self.shape = [name for name in names if name != LOOKUP], DraftShape.parse("auto+lookup")
        self.names, self._ssd = names, ssd
        self._members = [_find(name, target) for name in names]
        if ssd:
            methods = [get_method(member.method) for member in self._members if isinstance(member, StoredDrafter)]
            require(
                len(methods) == len(self._members) == 1 and isinstance(methods[0], DraftModelMethod),
                "SSD needs one drafter, and a language model of its own: the others wait for the target's states.",
            )
            require(self.shape.is_fixed and not self.shape.is_tree, f"SSD drafts a fixed chain, not {self.shape}.")

    def load(self, target: ModelRunner) -> list[Proposer]:
        proposers = [self._load(member, target) for member in self._members]
        if proposers and self.shape.at_most(reach := proposers[0].max_depth) != self.shape:
            log.warning("This drafter reaches %d tokens ahead, so %s is cut to that.", reach, self.shape)
        return proposers

    def _load(self, member: StoredDrafter | int | None, target: ModelRunner) -> Proposer:
        if not isinstance(member, StoredDrafter):
            return LookupProposer(target) if member is None else FirstLayersProposer(target, member)
        if not (ssd := self._ssd):
            return member.load(target)
        member.warn_if_trained_for_another(target.source)
        method = get_method(member.method)
        assert isinstance(method, DraftModelMethod)  # checked in __init__
        return SSDProposer(method, member.folder, target, ssd.placement, self.shape.depth, ssd.fan_out, ssd.damping)


def _find(name: str, target: ModelSource) -> StoredDrafter | int | None:
    """A number of the target's layers, or None for lookup."""
    if not name.startswith("layers:"):
        return None if name == LOOKUP else StoredDrafter.find(name)
    count, depth = re.fullmatch(r"layers:([0-9]+)", name), target.text_config.num_hidden_layers
    number = int(count[1]) if count else 0
    require(0 < number < depth, f"{name} must be layers:N with N from 1 to {depth - 1}, for {target.name}.")
    return number
