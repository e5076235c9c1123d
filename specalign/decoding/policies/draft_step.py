"""Carries out a round's plan for the adaptive policy: runs the drafters, and keeps the nodes that are worth verifying.

On a GPU this is captured in the round's graph, and reads no tensor on the host.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from specalign.decoding.batch import RoundInputs
from specalign.decoding.draft import Draft, keep_nodes
from specalign.decoding.draft_tree import NodeSource
from specalign.decoding.drafter_runner import DrafterCall
from specalign.decoding.policies.acceptance_stats import AcceptanceStats
from specalign.decoding.policies.base import DraftPlan
from specalign.decoding.policies.candidates import Candidates, combine_by_row, merge_with_lookup, path_probabilities
from specalign.decoding.policies.cost_model import CostModel
from specalign.decoding.policies.expansion import CostAwareExpansion
from specalign.decoding.policies.feedback import Feedback
from specalign.decoding.policies.node_selection import count_until_first_unprofitable, count_with_best_net_gain
from specalign.decoding.policies.round_state import RoundState


@dataclass(frozen=True)
class DraftStep:
    """Drafts for one round. It adds the time of any levels beyond the plan's to `state.draft_seconds`."""

    state: RoundState
    acceptance: AcceptanceStats
    cost_model: CostModel
    reads_are_free: bool

    def run(self, inputs: RoundInputs, plan: DraftPlan) -> tuple[Draft, Feedback | None]:
        """Returns the draft that the target verifies and, if a drafter ran, every candidate node."""
        if not plan.calls:
            draft = Draft.root(inputs.anchors) if plan.lookup is None else plan.lookup
            return draft._replace(confidences=None), None

        if builder := self.state.tree_builder:
            (call,) = plan.calls
            draft = call.runner.draft(call, inputs, tree_builder=builder)
            self.state.draft_seconds[call.runner.index] += builder.expansion_seconds
            return draft, builder.feedback()

        assert plan.calibration is not None
        drafts = [self._run_drafter(call, inputs, plan.calibration) for call in plan.calls]
        draft = combine_by_row(drafts, is_chosen=[call.max_depths > 0 for call in plan.calls])
        candidates = Candidates.from_drafter(draft) if plan.lookup is None else merge_with_lookup(draft, plan.lookup)

        selected, kept = self._select_nodes(candidates, plan)
        return selected._replace(confidences=None), Feedback.of(candidates, kept)

    def _run_drafter(self, call: DrafterCall, inputs: RoundInputs, calibration: Tensor) -> Draft:
        if not self.reads_are_free:
            return call.runner.draft(call, inputs, needs_confidences=True)

        state = self.state
        index = call.runner.index
        level_seconds = self.cost_model.drafters[index].level_seconds(state.costs.batch_size)
        expansion = CostAwareExpansion(
            costs=state.costs,
            level_seconds=level_seconds,
            calibration=calibration[:, NodeSource.DRAFTER],
            is_used=call.max_depths > 0,
            mean_best_acceptance=self.acceptance.mean_best_acceptance(state.keys[index]),
        )
        draft = call.runner.draft(call, inputs, needs_confidences=True, expansion_policy=expansion)

        state.draft_seconds[index] += expansion.num_expansions * level_seconds
        for probability in expansion.best_acceptance_by_level:
            self.acceptance.record_best_acceptance(state.keys[index], probability)
        return draft

    def _select_nodes(self, candidates: Candidates, plan: DraftPlan) -> tuple[Draft, Tensor]:
        """Returns the draft that the target verifies, and each node's index [batch, nodes] among the candidates."""
        draft = candidates.draft
        num_nodes = min(plan.shape.num_nodes, draft.num_drafted)
        if self.reads_are_free or num_nodes < draft.num_drafted:
            assert plan.calibration is not None
            # No node is likelier than its parent, and the sort is stable, so a kept node's parent is kept too.
            ranked = path_probabilities(candidates, plan.calibration).sort(dim=1, descending=True, stable=True)
            if self.reads_are_free:
                num_nodes = self._count_worth_verifying(ranked.values[:, :num_nodes], draft.logits is not None)

            if draft.tree_mask is not None and num_nodes:
                kept = F.pad(ranked.indices[:, :num_nodes].sort().values + 1, (1, 0))
                return keep_nodes(draft, kept, plan.shape.depth), kept
            draft = draft._replace(tree_mask=None).resized(num_nodes)

        return draft, torch.arange(1 + num_nodes, device=draft.tokens.device).expand_as(draft.tokens)

    def _count_worth_verifying(self, ranked_probabilities: Tensor, is_sampled: bool) -> int:
        expected_tokens = ranked_probabilities.mean(0).tolist()
        if is_sampled:
            return count_until_first_unprofitable(expected_tokens, self.state.costs)
        return count_with_best_net_gain(expected_tokens, self.state.costs, range(1, len(expected_tokens) + 1))
