"""Summarises a request's output in the totals that a serving engine also reports, so that the two can be compared."""

from dataclasses import dataclass

from specalign.decoding.request import RequestOutput


@dataclass(frozen=True)
class RequestStats:
    """Holds a request's generated tokens, with its counts and times summed over the rounds."""

    token_ids: list[int]
    num_rounds: int  # forward passes of the target after the prefill
    offered: int  # the sum of the drafts' depths
    accepted: int  # drafted tokens that reached the output
    prefill_seconds: float
    decode_seconds: float


def request_stats(output: RequestOutput) -> RequestStats:
    """Sums an output's counts over its rounds."""
    return RequestStats(
        token_ids=output.token_ids,
        num_rounds=len(output.rounds),
        offered=sum(round_.offered for round_ in output.rounds),
        accepted=sum(round_.accepted for round_ in output.rounds),
        prefill_seconds=output.prefill_seconds,
        decode_seconds=output.decode_seconds,
    )
