"""Times decoders against each other round by round, on a machine whose speed varies."""

import time
from collections.abc import Sequence

from specalign.decoding.loop import Decoder
from specalign.decoding.request import Request, RequestOutput


class DecodeRun:
    """Runs one decoder over some requests, a step at a time, and adds up the time that its steps take."""

    def __init__(self, decoder: Decoder, requests: Sequence[Request], batch_size: int = 1) -> None:
        self.num_tokens = 0  # generated so far
        self.seconds = 0.0
        self._loop = decoder.run(requests, batch_size)
        self._lengths = [len(request.prompt) for request in requests]
        self._outputs: dict[int, RequestOutput] = {}

    @property
    def is_finished(self) -> bool:
        return len(self._outputs) == len(self._lengths)

    @property
    def outputs(self) -> list[RequestOutput]:
        return [self._outputs[index] for index in range(len(self._lengths))]

    @property
    def answers(self) -> list[list[int]]:
        return [output.token_ids for output in self.outputs]

    @property
    def num_decoded(self) -> int:
        """Returns the number of tokens that came from rounds. Each answer's first comes from its prefill."""
        return self.num_tokens - len(self._lengths)

    @property
    def decode_seconds(self) -> float:
        return self.seconds - sum(output.prefill_seconds for output in self.outputs)

    def step(self) -> None:
        """Waits for the next sequence that has new tokens. That runs a prefill or a round, if none is left over."""
        start_time = time.perf_counter()
        sequence = next(self._loop)
        self.seconds += time.perf_counter() - start_time

        index = sequence.request_index
        self.num_tokens += len(sequence.token_ids) - self._lengths[index]
        self._lengths[index] = len(sequence.token_ids)
        if sequence.finish_reason:
            self._outputs[index] = sequence.to_output()


def run_in_lockstep(runs: list[DecodeRun]) -> list[DecodeRun]:
    """Finishes the runs, and returns them. Their decoders must not share a KV cache.

    The run with the fewest tokens always goes next. A change in the machine's speed then affects the same part of the
    answers in every run.
    """
    while unfinished := [run for run in runs if not run.is_finished]:
        min(unfinished, key=lambda run: run.num_tokens).step()
    return runs
