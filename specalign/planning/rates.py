"""Defines the unit costs from which a run's time is estimated. They come from trials, or from `roofline.py`."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class DrafterRates:
    """Gives the seconds that one method's drafter takes. A token is one of an example, its prompt included."""

    setup: float  # until training runs at its speed: building, initialising and compiling
    per_trained_token: float  # on all ranks together, with the hidden states at hand
    per_validated_token: float
    save: float
    load: float  # for decoding
    rounds: dict[str, float]  # for one sequence, by fixed draft shape
    export: float
    accepted_length: float  # of a chain of `eval.chain_length`, as far as it is known before training


@dataclass(frozen=True, kw_only=True)
class Rates:
    """Gives the seconds that the target's work takes, on all ranks together unless it is for one sequence."""

    basis: str  # says for people where the figures come from
    is_measured: bool
    num_ranks: int
    num_gpus: int  # that the run occupies

    load: float  # the target, or a vLLM with it
    per_answer: float  # its prompt's prefill included
    answer_length: float  # the mean
    per_recomputed_token: float  # for its hidden states
    prefill: float  # of one prompt
    plain_step: float  # for one sequence
    per_audited_answer: float  # in the unmodified target
    drafters: dict[str, DrafterRates] = field(default_factory=dict)  # by method
