"""Measures acceptance by drafting along recorded answers of the target, with no target pass for each drafter.

This is exact under greedy decoding, where the target's tokens are the same whichever drafter is used.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from specalign.decoding.draft import Draft, VerifyResult
from specalign.decoding.generate import generate_plain
from specalign.decoding.known_texts import KnownTexts
from specalign.decoding.proposer import Proposer
from specalign.decoding.request import Request, RequestOutput
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.distributed.process_group import ProcessGroup
from specalign.target.runner import ModelRunner
from specalign.utils.tensors import to_host


class Recording:
    """Holds the target's answers to this rank's prompts, with the hidden states that drafters have asked for so far."""

    def __init__(
        self,
        target: ModelRunner,
        prompts: Sequence[list[int]],
        max_new_tokens: int,
        sampling: SamplingParams,
        stop_ids: Collection[int],
        batch_size: int,
        process_group: ProcessGroup,
    ) -> None:
        self._target = target
        self._max_new_tokens = max_new_tokens
        self._sampling = sampling
        self._stop_ids = stop_ids
        self._batch_size = batch_size
        self._process_group = process_group

        # Both are keyed by a prompt's index among those of all ranks.
        local_indices = range(process_group.rank, len(prompts), process_group.size)
        self._prompts = {index: prompts[index] for index in local_indices}
        self._answers: dict[int, RequestOutput] = {}

        self._is_recorded = False
        self._aux_layer_ids: set[int] = set()

    def include(self, aux_layer_ids: Collection[int]) -> None:
        """Records the answers with these layers' hidden states. The target runs again only if a layer is new."""
        if self._is_recorded and self._aux_layer_ids.issuperset(aux_layer_ids):
            return
        self._is_recorded = True
        self._aux_layer_ids.update(aux_layer_ids)

        prompt_indices = list(self._prompts)
        requests = [self._request(index) for index in prompt_indices]
        with self._target.independent_passes():
            answers = generate_plain(self._target, requests, self._batch_size)
            self._answers = {prompt_indices[request_index]: answer for request_index, answer in answers}

    def replay(self, proposer: Proposer | None, shape: DraftShape) -> list[RequestOutput]:
        """Returns what the decoder would give for the prompts of all ranks, but with no times."""
        local_outputs: dict[int, RequestOutput] = {}
        indices = list(self._answers)
        # A drafter that uses the target's head may run the target once, to check that head.
        with self._target.independent_passes():
            for start in range(0, len(indices), self._batch_size):
                batch_indices = indices[start : start + self._batch_size]
                if proposer is None:
                    outputs = [self._answers[index] for index in batch_indices]
                else:
                    outputs = self._draft_along(batch_indices, proposer, shape)
                local_outputs.update(zip(batch_indices, map(_without_times, outputs), strict=True))

        all_outputs = {}
        for rank_outputs in self._process_group.gather(local_outputs):
            all_outputs.update(rank_outputs)
        return [all_outputs[index] for index in range(len(all_outputs))]

    def _request(self, index: int) -> Request:
        return Request(
            prompt=self._prompts[index],
            max_new_tokens=self._max_new_tokens,
            sampling=self._sampling,
            stop_ids=self._stop_ids,
            seed=index,
            aux_layer_ids=sorted(self._aux_layer_ids),
        )

    @torch.inference_mode()
    def _draft_along(self, indices: list[int], proposer: Proposer, shape: DraftShape) -> list[RequestOutput]:
        """Runs the rounds of a batch of answers. The recorded tokens take the place of the target's verification."""
        texts = [self._prompts[index] + self._answers[index].token_ids for index in indices]
        drafter = proposer.for_replay(texts)
        known = KnownTexts(
            self._target,
            drafter,
            requests=[self._request(index) for index in indices],
            texts=texts,
            hidden_states=[self._answers[index].hidden_states for index in indices],
            largest_shape=shape,
        )

        while running := [sequence for sequence in known.sequences if not sequence.finish_reason]:
            draft = known.draft(running, shape)._replace(logits=None)
            on_host, depths = to_host((draft._replace(tree_mask=None), draft.depths()))
            for row, sequence in enumerate(running):
                continuation = texts[sequence.slot][len(sequence.token_ids) :]
                sequence.advance(_follow(on_host, row, int(depths[row]), continuation))

        if drafter.cache is not None:
            drafter.cache.release()
        return [sequence.to_output() for sequence in known.sequences]


def _without_times(output: RequestOutput) -> RequestOutput:
    """Keeps what a replay reports. The hidden states stay on their rank."""
    return replace(output, prefill_seconds=0.0, decode_seconds=0.0, round_seconds=(), batch_sizes=(), hidden_states={})


def _follow(draft: Draft, row: int, depth: int, continuation: list[int]) -> VerifyResult:
    """Accepts the path of one sequence's draft, read from the device, that matches the target's continuation."""
    tokens = draft.tokens[row].tolist()
    parents = draft.parents[row].tolist()

    path = [0]
    for node in range(1, len(tokens)):
        num_accepted = len(path) - 1
        if (
            num_accepted < len(continuation)
            and parents[node] == path[-1]
            and tokens[node] == continuation[num_accepted]
        ):
            path.append(node)

    confidences = [] if draft.confidences is None else draft.confidences[row, :depth].tolist()
    return VerifyResult(path, continuation[: len(path)], depth, confidences)
