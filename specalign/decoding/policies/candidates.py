"""Merges, scores and prunes a batch's drafts on the device, so that the adaptive policy need not read them first."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specalign.decoding.draft import NO_PARENT, Draft
from specalign.decoding.draft_tree import NodeSource
from specalign.decoding.policies.calibration import acceptance_probabilities
from specalign.decoding.shapes import AUTO


class Candidates(NamedTuple):
    """Holds the nodes that may be verified, and says what proposed each."""

    draft: Draft  # it has confidences
    sources: Tensor  # [batch, nodes - 1], of `NodeSource` values

    @classmethod
    def from_drafter(cls, draft: Draft) -> "Candidates":
        return cls(draft, torch.full_like(draft.tokens[:, 1:], NodeSource.DRAFTER))


def combine_by_row(drafts: Sequence[Draft], is_chosen: Sequence[Tensor]) -> Draft:
    """Takes each row from the drafter that was chosen for it. Each of `is_chosen` is [batch]."""
    if len(drafts) == 1:
        return drafts[0]

    num_drafted = max(draft.num_drafted for draft in drafts)
    combined, *others = (draft._replace(tree_mask=None).resized(num_drafted) for draft in drafts)
    for other, rows in zip(others, is_chosen[1:], strict=True):
        assert combined.confidences is not None and other.confidences is not None
        logits = None
        if combined.logits is not None and other.logits is not None:
            logits = torch.where(rows[:, None, None], other.logits, combined.logits)
        combined = Draft(
            tokens=torch.where(rows[:, None], other.tokens, combined.tokens),
            parents=torch.where(rows[:, None], other.parents, combined.parents),
            logits=logits,
            confidences=torch.where(rows[:, None], other.confidences, combined.confidences),
        )

    if all(draft.tree_mask is None for draft in drafts):
        return combined
    return Draft.tree(combined.tokens, combined.parents, min(num_drafted, AUTO.depth), combined.confidences)


def merge_with_lookup(draft: Draft, lookup: Draft) -> Candidates:
    """Returns the union of two trees with the same root. A node in both appears once, with a higher confidence."""
    assert draft.confidences is not None and lookup.confidences is not None
    is_twin = _same_paths(draft, lookup)  # [batch, the draft's nodes, lookup's nodes]
    has_twin = is_twin.any(1)

    # Lookup's nodes are appended, and those that the draft has too become padding.
    appended_indices = torch.arange(
        draft.num_drafted, draft.num_drafted + 1 + lookup.num_drafted, device=is_twin.device
    )
    merged_indices = torch.where(has_twin, is_twin.long().argmax(1), appended_indices)
    lookup_parents = merged_indices.gather(1, lookup.parents.clamp(min=0))
    lookup_parents = lookup_parents.masked_fill(has_twin | (lookup.parents == NO_PARENT), NO_PARENT)

    # A shared token is taken to be wrong only if the drafter and lookup are both wrong, independently.
    is_shared = is_twin[:, 1:, 1:]
    lookup_confidences = (is_shared * lookup.confidences[:, None]).amax(2)
    confidences = 1 - (1 - draft.confidences) * (1 - lookup_confidences)

    tokens = torch.cat([draft.tokens, lookup.tokens[:, 1:]], dim=1)
    merged = Draft.tree(
        tokens,
        parents=torch.cat([draft.parents, lookup_parents[:, 1:]], dim=1),
        max_depth=AUTO.depth,
        confidences=torch.cat([confidences, lookup.confidences], dim=1),
    )
    sources = is_shared.any(2) * int(NodeSource.DRAFTER_AND_LOOKUP)
    return Candidates(merged, F.pad(sources, (0, lookup.num_drafted), value=int(NodeSource.LOOKUP)))


def _same_paths(left: Draft, right: Draft) -> Tensor:
    """Marks the pairs of nodes that are reached through the same tokens, as [batch, left nodes, right nodes]."""
    left_depths = left.node_depths()[:, :, None]
    is_real = (left.parents != NO_PARENT)[:, :, None] & (right.parents != NO_PARENT)[:, None]
    is_alike = (
        is_real & (left.tokens[:, :, None] == right.tokens[:, None]) & (left_depths == right.node_depths()[:, None])
    )

    # Two paths are the same if a pair of their nodes is alike at every depth.
    num_alike = left.ancestors().float() @ is_alike.float() @ right.ancestors().float().transpose(1, 2)
    is_same = is_alike & (num_alike == left_depths)
    is_same[:, 0, 0] = True  # the roots
    return is_same


def path_probabilities(candidates: Candidates, calibration: Tensor) -> Tensor:
    """Returns the probability [batch, nodes - 1] that each drafted node and all its ancestors are accepted.

    That is also the number of tokens that verifying the node is expected to add. It is 0 for padding.
    """
    draft = candidates.draft
    assert draft.confidences is not None
    parents = draft.parents[:, 1:]

    weights = calibration.gather(1, candidates.sources[..., None].expand(-1, -1, calibration.shape[2]))
    probabilities = acceptance_probabilities(draft.confidences, parents > 0, weights) * (parents != NO_PARENT)
    if draft.tree_mask is None:
        return probabilities.cumprod(1)

    # At most one child of a node is accepted, so siblings are scaled down if their probabilities sum above 1.
    sibling_totals = ((parents[:, :, None] == parents[:, None]) * probabilities[:, None]).sum(2)
    probabilities = probabilities / sibling_totals.clamp(min=1)
    return torch.where(draft.tree_mask[:, 1:, 1:], probabilities[:, None], 1).prod(2)
