"""Measures acceptance by drafting along recorded answers of the target, with no target pass for each drafter.

This is exact under greedy decoding, where the target's tokens are the same whichever drafter is used.
"""

from collections.abc import Collection, Sequence

import torch

from specalign.decoding.draft import Draft, tree_depth
from specalign.decoding.plain_batch import PlainOutput, PlainRequest, generate_plain
from specalign.decoding.proposer import Proposer
from specalign.decoding.sampling import Sampler, SamplingParams
from specalign.decoding.sequence import RequestOutput, RoundStats, as_lists
from specalign.decoding.shapes import DraftShape
from specalign.distributed.process_group import ProcessGroup
from specalign.target.hidden_states import HiddenStates
from specalign.target.runner import ModelRunner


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
        self._answers: dict[int, PlainOutput] = {}

        self._is_recorded = False
        self._aux_layer_ids: set[int] = set()

    def include(self, aux_layer_ids: Collection[int]) -> None:
        """Records the answers with these layers' hidden states. The target runs again only if a layer is new."""
        if self._is_recorded and self._aux_layer_ids.issuperset(aux_layer_ids):
            return
        self._is_recorded = True
        self._aux_layer_ids.update(aux_layer_ids)

        prompt_indices = list(self._prompts)
        requests = [PlainRequest(prompt, index, sorted(self._aux_layer_ids)) for index, prompt in self._prompts.items()]
        with self._target.independent_passes():
            answers = generate_plain(
                self._target,
                requests,
                batch_size=self._batch_size,
                max_new_tokens=self._max_new_tokens,
                sampling=self._sampling,
                stop_ids=self._stop_ids,
            )
            self._answers = {prompt_indices[request_index]: answer for request_index, answer in answers}

    def replay(self, proposer: Proposer | None, shape: DraftShape) -> list[RequestOutput]:
        """Returns what the decoder would give for the prompts of all ranks, but with no times."""
        local_outputs = {}
        # A drafter that uses the target's head may run the target once, to check that head.
        with self._target.independent_passes():
            for index, answer in self._answers.items():
                if proposer is None:
                    plain_rounds = [RoundStats(offered=0, accepted=0, emitted=1)] * (len(answer.token_ids) - 1)
                    local_outputs[index] = _untimed_output(answer, plain_rounds, confidences=[])
                else:
                    local_outputs[index] = self._draft_along(self._prompts[index], answer, proposer, shape)

        outputs = {}
        for rank_outputs in self._process_group.gather(local_outputs):
            outputs.update(rank_outputs)
        return [outputs[index] for index in range(len(outputs))]

    @torch.inference_mode()
    def _draft_along(
        self, prompt: list[int], answer: PlainOutput, proposer: Proposer, shape: DraftShape
    ) -> RequestOutput:
        """Runs the rounds of one answer. The recorded tokens take the place of the target's verification."""
        target = self._target
        sequence = prompt + answer.token_ids
        max_length = min(len(prompt) + self._max_new_tokens, target.context_length)
        drafter = proposer.for_replay(sequence)

        def hidden_states(start: int, stop: int) -> HiddenStates:
            return {
                layer_id: answer.hidden_states[layer_id][start:stop].to(target.device)
                for layer_id in drafter.aux_layer_ids
            }

        drafter.start(prompt, hidden_states(0, len(prompt) - 1), Sampler(self._sampling, target.device))

        rounds = []
        confidences = []
        previous_length = len(prompt)
        length = len(prompt) + 1  # the prefill emits one token
        while length < len(sequence):
            allowed_shape = shape.at_most(max_length - length - 1)
            if allowed_shape.depth:
                new_hidden_states = hidden_states(previous_length - 1, length - 1)
                draft = drafter.propose(sequence[:length], new_hidden_states, allowed_shape)
            else:
                draft = Draft.chain(target.tensor([sequence[length - 1]]))  # the root alone

            tokens, parents = torch.stack([draft.tokens, draft.parents]).tolist()
            num_accepted = _count_accepted(tokens, parents, continuation=sequence[length:])
            num_emitted = min(num_accepted + 1, len(sequence) - length)
            rounds.append(RoundStats(offered=tree_depth(parents), accepted=num_accepted, emitted=num_emitted))
            confidences.append(draft.confidences)

            previous_length = length
            length += num_emitted
        return _untimed_output(answer, rounds, as_lists(confidences))


def _untimed_output(answer: PlainOutput, rounds: list[RoundStats], confidences: list[list[float]]) -> RequestOutput:
    return RequestOutput(
        token_ids=answer.token_ids,
        finish_reason=answer.finish_reason,
        rounds=rounds,
        prefill_seconds=0.0,
        decode_seconds=0.0,
        confidences=confidences,
    )


def _count_accepted(tokens: list[int], parents: list[int], continuation: list[int]) -> int:
    """Returns the length of the path from the draft tree's root that matches the target's continuation."""
    last_accepted_node = 0
    num_accepted = 0
    for node in range(1, len(tokens)):
        if num_accepted == len(continuation):
            break
        if parents[node] == last_accepted_node and tokens[node] == continuation[num_accepted]:
            last_accepted_node = node
            num_accepted += 1
    return num_accepted
