"""Holds the state of a request while it is being decoded."""

import torch
from torch import Tensor

from specalign.decoding.draft import VerifyResult
from specalign.decoding.proposer import DraftRequest, ExpansionPolicy, Proposer
from specalign.decoding.request import Request, RequestOutput, RoundStats, as_lists
from specalign.decoding.sampling import Sampler
from specalign.decoding.shapes import DraftShape
from specalign.target.hidden_states import HiddenStates
from specalign.target.packed_cache import SequenceCache


class DrafterState:
    """Pairs one sequence's proposer with the target's hidden states that the proposer has not yet been given.

    The hidden states accumulate through the rounds in which this drafter is not used.
    """

    def __init__(self, proposer: Proposer) -> None:
        self.proposer = proposer
        self.num_rounds = 0  # in which it has drafted
        self._pending_hidden_states: list[HiddenStates] = []

    def start(self, prompt: list[int], prefill_hidden_states: HiddenStates, sampler: Sampler) -> None:
        """Starts the proposer from the prefill's hidden states, each [1, prompt tokens, width].

        The last position's are held back for the first draft, where they arrive with the first generated token.
        """
        all_but_last = {layer_id: prefill_hidden_states[layer_id][0, :-1] for layer_id in self.proposer.aux_layer_ids}
        self.proposer.start(prompt, all_but_last, sampler)
        self.append_hidden_states({layer_id: states[0, -1:] for layer_id, states in prefill_hidden_states.items()})

    def append_hidden_states(self, hidden_states: HiddenStates) -> None:
        """Keeps the hidden states of new positions, each [positions, width], for the next draft."""
        if self.proposer.aux_layer_ids:
            self._pending_hidden_states.append(hidden_states)

    def make_draft_request(
        self, token_ids: list[int], shape: DraftShape, expansion_policy: ExpansionPolicy | None
    ) -> DraftRequest:
        """Moves all pending hidden states into a request for a draft, and counts the round."""
        hidden_states = {
            layer_id: torch.cat([part[layer_id] for part in self._pending_hidden_states])
            for layer_id in self.proposer.aux_layer_ids
        }
        self._pending_hidden_states = []
        self.num_rounds += 1
        return DraftRequest(self.proposer, token_ids, hidden_states, shape, expansion_policy)


class Sequence:
    """Tracks a running request: its tokens, its KV cache, its drafters and the statistics of its rounds."""

    def __init__(
        self,
        request_index: int,
        request: Request,
        max_length: int,
        sampler: Sampler,
        kv_cache: SequenceCache,
        drafter_states: list[DrafterState],
    ) -> None:
        self.request_index = request_index  # among the requests of this call of the decoder
        self.request = request
        self.max_length = max_length  # in tokens, the prompt included
        self.sampler = sampler
        self.kv_cache = kv_cache  # the target's; between rounds it holds all of `token_ids` but the last
        self.drafter_states = drafter_states  # one for each of the policy's proposers

        self.token_ids = list(request.prompt)  # the prompt, then the output; the last is the anchor token
        self.finish_reason: str | None = None
        self.prefill_seconds = 0.0

        # Each of these has one entry a round.
        self._rounds: list[RoundStats] = []
        self._round_seconds: list[float] = []
        self._batch_sizes: list[int] = []
        self._confidences: list[Tensor | None] = []  # left on the device until the sequence ends

    @property
    def max_draft_depth(self) -> int:
        """Returns the depth of the deepest draft that leaves room within `max_length` for the bonus token."""
        return self.max_length - len(self.token_ids) - 1

    def advance(self, result: VerifyResult, hidden_states: HiddenStates, confidences: Tensor | None) -> None:
        """Applies a round's result. `hidden_states` are the target's for the nodes of `result.path`."""
        # Rollback: the forward pass cached every node of the draft, and only the root and the accepted nodes stay.
        num_cached_before_round = len(self.token_ids) - 1
        self.kv_cache.rollback(num_cached_before_round, result.path)

        for drafter_state in self.drafter_states:
            drafter_state.append_hidden_states(hidden_states)

        num_emitted = self.append_tokens(result.tokens)
        num_accepted = min(len(result.path) - 1, num_emitted)
        self._rounds.append(RoundStats(offered=result.draft_depth, accepted=num_accepted, emitted=num_emitted))
        self._confidences.append(confidences)

    def append_tokens(self, token_ids: list[int]) -> int:
        """Appends tokens up to and including the first that stops the output, and returns how many were appended."""
        on_token = self.request.on_token
        for num_appended, token_id in enumerate(token_ids, start=1):
            self.token_ids.append(token_id)
            stopped_by_callback = on_token is not None and on_token(token_id)
            if stopped_by_callback or token_id in self.request.stop_ids:
                self.finish_reason = "stop"
                return num_appended

        if len(self.token_ids) >= self.max_length:
            self.finish_reason = "length"
        return len(token_ids)

    def record_round_time(self, seconds: float, batch_size: int) -> None:
        """Records how long the last round took for the whole batch."""
        self._round_seconds.append(seconds)
        self._batch_sizes.append(batch_size)

    def release(self) -> None:
        """Frees the sequence's KV cache, and tells its drafters that the request has ended."""
        self.kv_cache.rollback(0)
        for drafter_state in self.drafter_states:
            drafter_state.proposer.finish()

    def to_output(self) -> RequestOutput:
        """Returns the output so far. A sequence that has not finished is reported as cancelled."""
        return RequestOutput(
            token_ids=self.token_ids[len(self.request.prompt) :],
            finish_reason=self.finish_reason or "cancelled",
            rounds=self._rounds,
            prefill_seconds=self.prefill_seconds,
            decode_seconds=sum(self._round_seconds),
            round_seconds=self._round_seconds,
            confidences=as_lists(self._confidences),
            batch_sizes=self._batch_sizes,
            rounds_by_drafter=[drafter_state.num_rounds for drafter_state in self.drafter_states],
        )
