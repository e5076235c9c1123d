"""Greedy acceptance with no target pass for each drafter: the target's text is the same whoever drafts."""

from collections.abc import Collection, Sequence

import torch

from specalign.decoding.draft import Draft, Proposer, tree_depth
from specalign.decoding.plain_batch import PlainOutput, PlainRequest, generate_plain
from specalign.decoding.sampling import Sampler, SamplingParams
from specalign.decoding.sequence import RequestOutput, RoundStats, as_lists
from specalign.decoding.shapes import DraftShape
from specalign.distributed.process_group import ProcessGroup
from specalign.target.hidden_states import HiddenStates
from specalign.target.runner import ModelRunner


class Recording:
    """The target's answers to this rank's prompts, with the features that drafters have asked for so far."""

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
        self._target, self._process_group, self._sampling, self._max_new_tokens = (
            target,
            process_group,
            sampling,
            max_new_tokens,
        )
        self._options = batch_size, max_new_tokens, sampling, stop_ids
        self._prompts = dict(list(enumerate(prompts))[process_group.rank :: process_group.size])
        self._answers: dict[int, PlainOutput] = {}
        self._aux_layer_ids: set[int] | None = None

    def include(self, aux_layer_ids: Collection[int]) -> None:
        """The target answers again only if a tap is new."""
        if self._aux_layer_ids is None or not self._aux_layer_ids.issuperset(aux_layer_ids):
            self._aux_layer_ids = {*(self._aux_layer_ids or ()), *aux_layer_ids}
            indices = list(self._prompts)
            requests = [
                PlainRequest(prompt, index, sorted(self._aux_layer_ids)) for index, prompt in self._prompts.items()
            ]
            with self._target.independent_passes():
                answers = generate_plain(self._target, requests, *self._options)
                self._answers = {indices[index]: answer for index, answer in answers}

    def replay(self, proposer: Proposer | None, shape: DraftShape) -> list[RequestOutput]:
        """What the live decoder gives for every prompt, but with no times."""
        own = {}
        # A drafter that reads the target's head may run it once, to check it.
        with self._target.independent_passes():
            for index, answer in self._answers.items():
                rounds, confidences = self._rounds(self._prompts[index], answer, proposer, shape)
                own[index] = RequestOutput(answer.token_ids, answer.finish_reason, rounds, 0.0, 0.0, (), confidences)
        outputs = {index: decoded for part in self._process_group.gather(own) for index, decoded in part.items()}
        return [outputs[index] for index in range(len(outputs))]

    @torch.inference_mode()
    def _rounds(
        self, prompt: list[int], answer: PlainOutput, proposer: Proposer | None, shape: DraftShape
    ) -> tuple[list[RoundStats], list[list[float]]]:
        target, text = self._target, prompt + answer.token_ids
        if proposer is None:
            return [RoundStats(0, 0, 1)] * (len(answer.token_ids) - 1), []

        def hidden_states(start: int, stop: int) -> HiddenStates:
            return {
                layer_id: answer.hidden_states[layer_id][start:stop].to(target.device)
                for layer_id in drafter.aux_layer_ids
            }

        drafter, end = proposer.for_replay(text), min(len(prompt) + self._max_new_tokens, target.context_length)
        drafter.start(prompt, hidden_states(0, len(prompt) - 1), Sampler(self._sampling, target.device))
        rounds, before, length = [], len(prompt), len(prompt) + 1
        confidences = []
        while length < len(text):
            draft = Draft.chain(target.tensor([text[length - 1]]))
            if (room := shape.at_most(end - length - 1)).depth:
                draft = drafter.propose(text[:length], hidden_states(before - 1, length - 1), room)
            tokens, parents = torch.stack([draft.tokens, draft.parents]).tolist()
            confidences.append(draft.confidences)
            accepted = _count_accepted(tokens, parents, text[length:])
            rounds.append(RoundStats(tree_depth(parents), accepted, min(accepted + 1, len(text) - length)))
            before, length = length, length + rounds[-1].emitted
        return rounds, as_lists(confidences)


def _count_accepted(tokens: list[int], parents: list[int], truth: list[int]) -> int:
    tip = accepted = 0
    for node in range(1, len(tokens)):
        if parents[node] == tip and truth[accepted : accepted + 1] == [tokens[node]]:
            tip, accepted = node, accepted + 1
    return accepted
