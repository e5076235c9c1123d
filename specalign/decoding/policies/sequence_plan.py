"""Holds what the adaptive policy knows about one sequence: across its rounds, and within the current round."""

from collections import abc
from dataclasses import dataclass, field

from torch import Tensor

from specalign.decoding.draft import Draft
from specalign.decoding.draft_tree import DraftTree, draft_from_tree
from specalign.decoding.lookup import SuffixMatcher
from specalign.decoding.policies.acceptance_stats import CalibrationKey
from specalign.decoding.policies.speed_stats import DrafterStats
from specalign.decoding.sequence import Sequence


@dataclass
class SequenceHistory:
    """Holds the state that lasts from a sequence's first round to its last."""

    drafter_stats: list[DrafterStats]  # one for each proposer
    suffix_matcher: SuffixMatcher = field(default_factory=SuffixMatcher)


@dataclass
class SequencePlan:
    """Holds the decisions for one sequence in one round. `AdaptiveDraftPolicy.draft` fills it in, step by step."""

    sequence: Sequence
    history: SequenceHistory

    lookup_tree: DraftTree  # what prompt lookup proposes
    candidate_tree: DraftTree  # the nodes that may be verified: lookup's tree, the drafter's, or the two merged
    selected_tree: DraftTree = field(default_factory=list)  # the candidates that the target verifies

    lookup_probability: float = 0.0  # the acceptance probability of lookup's likeliest next token
    merges_lookup: bool = False  # whether a drafter's draft is merged with lookup's tree, or replaces it

    drafter_index: int | None = None  # None if no drafter runs
    draft_seconds: float = 0.0  # by the cost model, catching up included
    # The drafter's draft, if it was sampled and not merged. Rejection sampling needs its logits, which a tree lacks.
    sampled_chain: Draft | None = None

    @property
    def is_greedy(self) -> bool:
        return self.sequence.request.sampling.is_greedy

    @property
    def lookup_key(self) -> CalibrationKey:
        """Returns the key under which `lookup_tree` is calibrated."""
        return CalibrationKey(drafter_index=None, is_greedy=self.is_greedy, merges_lookup=False)

    @property
    def drafter_key(self) -> CalibrationKey:
        """Returns the key under which the chosen drafter's tree is calibrated."""
        return CalibrationKey(self.drafter_index, self.is_greedy, self.merges_lookup)

    def to_draft(self, to_device: abc.Callable[[abc.Sequence[int]], Tensor]) -> Draft:
        """Returns `selected_tree` as a draft on the device."""
        if self.sampled_chain is not None:
            return self.sampled_chain.truncated(num_drafted=len(self.selected_tree) - 1)
        return draft_from_tree(self.selected_tree, to_device)
