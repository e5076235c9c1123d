"""Holds what the adaptive policy's steps pass to each other within one round."""

from dataclasses import dataclass, field

from specalign.decoding.policies.acceptance_stats import CalibrationKey
from specalign.decoding.policies.host_tree import HostTreeBuilder
from specalign.decoding.policies.round_costs import RoundCosts


@dataclass
class RoundState:
    """Holds the host's state of the current round."""

    costs: RoundCosts
    max_nodes: int  # that each sequence may have verified
    stored_target_seconds: list[float] | None = None  # `costs.target_seconds` before a correction, if there is one
    choices: list[int] = field(default_factory=list)  # each sequence's drafter, by index, if any runs
    keys: dict[int, CalibrationKey] = field(default_factory=dict)  # of each drafter that runs
    draft_seconds: dict[int, float] = field(default_factory=dict)  # of each drafter that runs, catching up included
    tree_builder: HostTreeBuilder | None = None  # if the draft is built on the host
