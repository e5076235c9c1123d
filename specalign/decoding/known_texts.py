"""Runs a drafter along texts whose hidden states are already known, with no pass of the target."""

from collections import abc

import torch

from specalign.decoding.batch import Batch
from specalign.decoding.draft import Draft
from specalign.decoding.drafter_runner import DrafterRunner
from specalign.decoding.proposer import ExpansionPolicy, Proposer
from specalign.decoding.request import Request
from specalign.decoding.sequence import Sequence
from specalign.decoding.shapes import DraftShape
from specalign.target.cache import SlotCache
from specalign.target.hidden_states import HiddenStates
from specalign.target.runner import ModelRunner
from specalign.target.step import Slots, chain_step


class KnownTexts:
    """Drafts as the decode loop does, from anchors that the caller chooses. Use it under `torch.inference_mode`.

    `sequences` start as their prefill leaves them. To move an anchor, append the text's next tokens to its sequence.
    """

    def __init__(
        self,
        target: ModelRunner,
        proposer: Proposer,
        requests: abc.Sequence[Request],
        texts: abc.Sequence[list[int]],
        hidden_states: abc.Sequence[HiddenStates],
        largest_shape: DraftShape,
    ) -> None:
        """A text is a request's prompt and an answer. Its hidden states [tokens, width] may omit the last token."""
        self._device = target.device
        longest = max(len(text) for text in texts)
        history = SlotCache(target.device, num_slots=len(texts), capacity=longest)
        self.drafter = DrafterRunner(proposer, history)
        if proposer.cache is not None:
            capacity = self.drafter.capacity_for(longest, largest_shape)
            proposer.cache.prepare(len(texts), capacity, self.drafter.max_pass_tokens(largest_shape))

        self.sequences = []
        for slot, (request, text, states) in enumerate(zip(requests, texts, hidden_states, strict=True)):
            self._store(history, slot, text, {layer_id: states[layer_id] for layer_id in proposer.aux_layer_ids})
            max_length = min(len(request.prompt) + request.max_new_tokens, target.context_length)
            sequence = Sequence(slot, request, slot, max_length)
            sequence.append_tokens([text[len(request.prompt)]])
            self.drafter.start([sequence])
            self.sequences.append(sequence)

    def draft(
        self, sequences: list[Sequence], shape: DraftShape, expansion_policy: ExpansionPolicy | None = None
    ) -> Draft:
        """Returns a draft for each of these sequences."""
        batch = Batch(sequences, self._device)
        inputs = batch.inputs(max_depth=shape.depth, max_nodes=shape.num_nodes)
        if not any(self.drafter.max_depth(sequence) for sequence in sequences):
            return Draft.root(inputs.anchors)

        call = self.drafter.prepare(batch, shape)
        return self.drafter.draft(call, inputs, expansion_policy is not None, expansion_policy)

    def _store(self, history: SlotCache, slot: int, text: list[int], hidden_states: HiddenStates) -> None:
        slots = Slots(torch.full((1,), slot, device=self._device))
        start = torch.zeros_like(slots.indices)
        history.write_tokens(chain_step(slots, start, len(text)), torch.tensor([text]).to(self._device))
        for layer_id, states in hidden_states.items():
            step = chain_step(slots, start, len(states))
            history.write_hidden_states(step, {layer_id: states[None].to(self._device)})
