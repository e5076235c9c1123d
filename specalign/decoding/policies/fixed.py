"""Implements the draft policy that drafts the same shape in every round."""

from typing import Any

import torch
from torch import Tensor

from specalign.decoding.batch import Batch, RoundInputs
from specalign.decoding.draft import Draft, VerifyResult
from specalign.decoding.drafter_runner import DrafterCall
from specalign.decoding.policies.base import DraftPlan, DraftPolicy
from specalign.decoding.proposer import Proposer
from specalign.decoding.shapes import DraftShape
from specalign.target.runner import ModelRunner


class FixedDraftPolicy(DraftPolicy):
    """Asks one drafter for the same shape in every round. If the shape has a threshold, a chain may end early."""

    def __init__(self, target: ModelRunner, proposer: Proposer | None, shape: DraftShape) -> None:
        """With no proposer, decoding is plain."""
        if proposer is None:
            super().__init__(target, [], shape)
        else:
            super().__init__(target, [proposer], shape.at_most(proposer.max_depth))

    def plan(self, batch: Batch) -> DraftPlan:
        shape = self.largest_shape
        if not shape.depth:
            return DraftPlan()

        (drafter,) = self.drafters
        max_depth = max(drafter.max_depth(sequence) for sequence in batch.sequences)
        if not max_depth:
            return DraftPlan()

        # At the end of an answer, the nodes that do not fit become padding. A shorter chain would need a graph of its
        # own, and a shallower tree may have other nodes than the same sequence gets in a batch.
        if not batch.is_captured and not shape.is_tree:
            shape = shape.at_most(max_depth)
        return DraftPlan(shape, calls=(drafter.prepare(batch, shape),))

    def draft(self, inputs: RoundInputs, plan: DraftPlan) -> tuple[Draft, Any]:
        if not plan.calls:
            return Draft.root(inputs.anchors), None

        (call,) = plan.calls
        if plan.shape.threshold is None:
            return call.runner.draft(call, inputs), None
        return self._draft_while_confident(call, inputs, plan.shape.threshold), None

    def record_results(self, batch: Batch, plan: DraftPlan, results: list[VerifyResult], feedback: Any) -> None:
        for call in plan.calls:
            for sequence, result in zip(batch.sequences, results, strict=True):
                call.runner.record_accepted(sequence, len(result.path) - 1, num_drafted=result.draft_depth)

    def _draft_while_confident(self, call: DrafterCall, inputs: RoundInputs, threshold: float) -> Draft:
        """Drafts chains that end before their first token with a confidence below `threshold`.

        Where reads are not free, the whole chain is drafted, and its doubtful end is only turned into padding.
        """
        is_open = call.max_depths > 0

        def expand_while_any_is_confident(confidences: Tensor) -> Tensor | None:
            nonlocal is_open
            is_open = is_open & (confidences[:, 0, 0] >= threshold)
            return torch.zeros_like(call.max_depths[:, None]) if is_open.any() else None

        reads_are_free = self.target.reads_are_free
        expansion_policy = expand_while_any_is_confident if reads_are_free else None
        draft = call.runner.draft(call, inputs, needs_confidences=True, expansion_policy=expansion_policy)

        assert draft.confidences is not None
        num_confident = (draft.confidences >= threshold).cumprod(1).sum(1)
        draft = draft.padded_beyond(num_confident)._replace(confidences=None)
        return draft.resized(int(draft.depths().max())) if reads_are_free else draft
