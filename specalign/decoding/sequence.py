"""Holds the state of a request while it is being decoded."""

import secrets
from collections import Counter

from specalign.decoding.draft import VerifyResult
from specalign.decoding.finite import require_unmarked
from specalign.decoding.request import Request, RequestOutput, RoundStats
from specalign.target.hidden_states import HiddenStates


class Sequence:
    """Tracks a running request on the host: its slot, its tokens and the statistics of its rounds."""

    def __init__(self, request_index: int, request: Request, slot: int, max_length: int) -> None:
        self.request_index = request_index  # among the requests of this call of the decoder
        self.request = request
        self.slot = slot  # in the target's cache, and in each drafter's
        self.max_length = max_length  # in tokens, the prompt included
        self.seed = secrets.randbits(64) if request.seed is None else request.seed

        # The prompt, then the output. The last is the anchor token, and the target's cache holds all the others.
        self.token_ids = list(request.prompt)
        self.finish_reason: str | None = None
        self.prefill_seconds = 0.0
        self.hidden_states: HiddenStates = {}  # those that the request asked for, once it has finished
        self.rounds_by_drafter: Counter[int] = Counter()  # by the drafter's index

        # Each of these has one entry a round.
        self._rounds: list[RoundStats] = []
        self._round_seconds: list[float] = []
        self._batch_sizes: list[int] = []
        self._confidences: list[list[float]] = []

    @property
    def max_draft_depth(self) -> int:
        """Returns the depth of the deepest draft that leaves room within `max_length` for the bonus token."""
        return self.max_length - len(self.token_ids) - 1

    def advance(self, result: VerifyResult) -> None:
        """Appends a round's tokens, and records its statistics."""
        num_emitted = self.append_tokens(result.tokens)
        num_accepted = min(len(result.path) - 1, num_emitted)
        self._rounds.append(RoundStats(offered=result.draft_depth, accepted=num_accepted, emitted=num_emitted))
        self._confidences.append(result.confidences)

    def append_tokens(self, token_ids: list[int]) -> int:
        """Appends tokens up to and including the first that stops the output, and returns how many were appended."""
        on_token = self.request.on_token
        for num_appended, token_id in enumerate(token_ids, start=1):
            require_unmarked(token_id, self.request, len(self.token_ids))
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

    def to_output(self) -> RequestOutput:
        """Returns the output so far. A sequence that has not finished is reported as cancelled."""
        return RequestOutput(
            token_ids=self.token_ids[len(self.request.prompt) :],
            finish_reason=self.finish_reason or "cancelled",
            rounds=self._rounds,
            prefill_seconds=self.prefill_seconds,
            decode_seconds=sum(self._round_seconds),
            round_seconds=self._round_seconds,
            confidences=self._confidences,
            batch_sizes=self._batch_sizes,
            rounds_by_drafter=self.rounds_by_drafter,
            hidden_states=self.hidden_states,
        )
