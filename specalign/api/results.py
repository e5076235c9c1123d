"""Defines what the public decoder returns for a prompt."""

from dataclasses import dataclass

from specalign.drafters.ssd.proposer import SSDReport


@dataclass(frozen=True)
class GenerationResult:
    """Holds the output for one prompt, and says how well speculation worked on it."""

    token_ids: list[int]  # the new tokens, including the stop token or the token that completed a stop string
    text: str  # without special tokens or the stop string
    finish_reason: str  # "stop", "length" or "cancelled"
    accepted_length: float  # tokens generated per forward pass of the target after the prefill, its own token included
    acceptance_rate: float | None  # accepted tokens / drafted tokens, a tree counting as its depth; None with no drafts
    tokens_per_second: float | None  # excludes the prefill; None if the prefill generated the only token
    is_lossy: bool  # typical acceptance was used, so the tokens do not have the target's distribution
    rounds_by_drafter: dict[str, int]  # how many rounds each drafter ran in; lookup is not listed
    ssd: SSDReport | None  # the statistics of speculative speculative decoding, if it is on
