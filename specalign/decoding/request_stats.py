"""An answer in counts and times alone, which is all that another engine tells."""

from dataclasses import dataclass

from specalign.decoding.sequence import RequestOutput


@dataclass(frozen=True)
class RequestStats:
    token_ids: list[int]
    num_rounds: int  # passes of the target after the prefill
    offered: int
    accepted: int
    prefill_seconds: float
    decode_seconds: float


def request_stats(decoded: RequestOutput) -> RequestStats:
    offered, accepted = (sum(getattr(round_, key) for round_ in decoded.rounds) for key in ("offered", "accepted"))
    seconds = decoded.prefill_seconds, decoded.decode_seconds
    return RequestStats(decoded.token_ids, len(decoded.rounds), offered, accepted, *seconds)
