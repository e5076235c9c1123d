"""The messages between the decoder's process and the SSD worker. Every command gets one reply."""

from dataclasses import dataclass
from pathlib import Path

from numpy.typing import NDArray

from specalign.decoding.sampling import SamplingParams
from specalign.drafters.method import DraftModelMethod
from specalign.target.placement import Placement
from specalign.target.source import ModelSource


@dataclass(frozen=True)
class LoadModel:
    """Tells the worker to load the draft model. It is the first command, and the reply is `Done` or `LoadFailed`."""

    method: DraftModelMethod
    folder: Path
    target: ModelSource
    vocab_size: int  # the target's
    placement: Placement  # of the draft model
    num_threads: int
    # The arguments of `OutcomeCache`.
    depth: int
    num_outcomes: int
    damping: float


@dataclass(frozen=True)
class StartSequence:
    """Tells the worker to prefill a new request's prompt. The reply is `Done`."""

    prompt: list[int]
    sampling: SamplingParams
    seed: int


@dataclass(frozen=True)
class GetDraft:
    """Asks the worker for the next draft. The reply is `DraftReply`."""

    new_tokens: list[int]  # those that the target has emitted since the last command
    depth: int


@dataclass(frozen=True)
class Done:
    """Reports that a command with no result has succeeded."""


@dataclass(frozen=True)
class LoadFailed:
    """Carries the message of the `UserError` that loading the draft model raised."""

    message: str


@dataclass(frozen=True)
class DraftReply:
    """Carries a chain of draft tokens."""

    tokens: list[int]
    logits: NDArray | None  # [tokens, vocabulary]: what the tokens were sampled from; None for a greedy draft
    is_hit: bool  # whether the draft had been prepared in advance
    seconds: float  # that the worker took to answer


Command = LoadModel | StartSequence | GetDraft
Reply = Done | LoadFailed | DraftReply


@dataclass(frozen=True)
class Envelope:
    """Numbers a message on the pipe. A reply has the number of its command."""

    number: int
    message: Command | Reply
