"""Runs the device's part of a round: drafting, the target's pass, verification and the rollback of the cache.

On a GPU all of it is one CUDA graph, with one graph for each size of batch and of draft. The context's length is an
input, and no part of a graph's key. The host reads the device once, at the end.
"""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specalign.decoding.batch import Batch, RoundInputs
from specalign.decoding.draft import Draft, VerifyResult
from specalign.decoding.policies.base import DraftPlan, DraftPolicy
from specalign.decoding.rejection_sampler import RejectionSampler
from specalign.kernels.graphs import Graphs
from specalign.target.model_output import ALL_POSITIONS
from specalign.target.runner import ModelRunner
from specalign.target.step import Step, chain_step, tree_step
from specalign.utils.tensors import to_host


class _RoundOutputs(NamedTuple):
    """Holds all that the host reads from a round."""

    paths_and_tokens: Any  # [batch, 2, nodes], from the rejection sampler
    draft_depths: Any  # [batch], or None in plain decoding
    confidences: Any  # [batch, nodes - 1], or None
    feedback: Any  # whatever the policy wants to learn from


class RoundRunner:
    """Runs the rounds of one decoder, and holds their graphs."""

    def __init__(
        self, target: ModelRunner, policy: DraftPolicy, rejection_sampler: RejectionSampler, graphs: Graphs
    ) -> None:
        self.target = target
        self.policy = policy
        self.rejection_sampler = rejection_sampler
        self.graphs = graphs

    def run(self, batch: Batch, aux_layer_ids: tuple[int, ...]) -> list[VerifyResult]:
        """Returns each sequence's result. The target's hidden states at `aux_layer_ids` are kept in its cache."""
        plan = self.policy.plan(batch)
        inputs = batch.inputs(max_depth=plan.shape.depth, max_nodes=plan.shape.num_nodes)
        num_sequences = len(batch.sequences)

        on_device = self.graphs.run(self._run_on_device, inputs, plan, aux_layer_ids, num_real_rows=num_sequences)
        outputs = to_host(on_device)

        results = _parse_results(outputs, num_sequences)
        self.policy.record_results(batch, plan, results, outputs.feedback)
        return results

    def _run_on_device(self, inputs: RoundInputs, plan: DraftPlan, aux_layer_ids: tuple[int, ...]) -> _RoundOutputs:
        if plan.calls:
            # The drafters read their tokens from the target's cache, which lacks only the anchors.
            self.target.cache.write_tokens(chain_step(inputs.slots, inputs.lengths, 1), inputs.anchors[:, None])

        draft, feedback = self.policy.draft(inputs, plan)
        start_time = time.perf_counter()
        logits = self.forward_draft(inputs, draft, aux_layer_ids)
        self.policy.record_target_pass(draft.num_drafted, time.perf_counter() - start_time)
        paths_and_tokens = self.accept(inputs, draft, logits, plan.shape.depth)

        draft_depths = draft.depths() if draft.num_drafted else None
        confidences = draft.confidences if draft.tree_mask is None else None
        return _RoundOutputs(paths_and_tokens, draft_depths, confidences, feedback)

    def forward_draft(self, inputs: RoundInputs, draft: Draft, aux_layer_ids: tuple[int, ...]) -> Tensor:
        """Runs the target once over every node of every draft, and returns its logits [batch, nodes, vocabulary]."""
        if draft.tree_mask is None:
            step = chain_step(inputs.slots, inputs.lengths, 1 + draft.num_drafted)
        else:
            step = tree_step(inputs.slots, inputs.lengths, draft.tree_mask)
        return forward_and_store(self.target, draft.tokens, step, aux_layer_ids)

    def accept(self, inputs: RoundInputs, draft: Draft, logits: Tensor, max_depth: int) -> Tensor:
        """Verifies the drafts, and leaves each accepted path in the target's cache directly after its anchor."""
        paths_and_tokens = self.rejection_sampler(inputs, draft, logits)
        # A chain's accepted nodes are already in place, and the next round overwrites the rest.
        if draft.tree_mask is not None:
            self._move_accepted_nodes(inputs, paths=paths_and_tokens[:, 0, : 1 + max_depth])
        return paths_and_tokens

    def _move_accepted_nodes(self, inputs: RoundInputs, paths: Tensor) -> None:
        """Moves the node `paths[row, k]` to the k-th entry after the row's anchor."""
        places = torch.arange(paths.shape[1], device=paths.device)
        nodes = torch.where(paths < 0, places, paths)
        if self.target.reads_are_free and bool((nodes == places).all()):
            return

        anchor_entries = inputs.lengths[:, None]
        slots = inputs.slots.indices
        self.target.cache.move(slots, old_entries=anchor_entries + nodes, new_entries=anchor_entries + places)


def forward_and_store(
    target: ModelRunner,
    tokens: Tensor,
    step: Step,
    aux_layer_ids: Sequence[int],
    logits_at: slice | Tensor = ALL_POSITIONS,
) -> Tensor:
    """Runs the target, keeps the tokens and their hidden states in its cache, and returns the logits."""
    output = target.forward_step(tokens, target.cache, step, aux_layer_ids, logits_at)
    target.cache.write_tokens(step, tokens)
    target.cache.write_hidden_states(step, output.hidden_states)
    return output.logits


def _parse_results(outputs: _RoundOutputs, num_sequences: int) -> list[VerifyResult]:
    """Splits the arrays that were read from the device by sequence, and drops their padding."""
    paths_and_tokens = outputs.paths_and_tokens[:num_sequences]
    path_lengths = (paths_and_tokens[:, 0] >= 0).sum(1).tolist()
    depths = [0] * num_sequences if outputs.draft_depths is None else outputs.draft_depths.tolist()
    confidences = [[]] * num_sequences if outputs.confidences is None else outputs.confidences.tolist()

    results = []
    for row, (path, tokens) in enumerate(paths_and_tokens.tolist()):
        length = path_lengths[row]
        results.append(VerifyResult(path[:length], tokens[:length], depths[row], confidences[row][: depths[row]]))
    return results
