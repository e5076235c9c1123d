"""Checks the decoder's answers against the target as transformers alone runs it.

The reference reads each answer whole, in one pass with no KV cache, and its logits go through transformers' logits
processors. So it shares no kernel, cache or sampler with the decoder.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from specalign.decoding.sampling import SamplingParams
from specalign.evaluation.results import Difference, DrafterWithShape
from specalign.target.runner import ModelRunner

_SIGNIFICANCE_LEVEL = 0.001  # how often the sampling test fails a correct decoder, at most

# The sampling test's power is estimated on simulated decoders that sample at too low a temperature.
_NUM_SIMULATIONS = 200
_SIMULATED_TEMPERATURE_FACTOR = 0.75

# How far apart two logits may be from rounding alone.
_ROUNDING_STEPS = 4  # in units of the dtype's epsilon, relative to the largest logit
_MIN_RELATIVE_TOLERANCE = 1e-4  # allows for sums that are taken in another order
_MIN_LOGIT_SCALE = 8  # a logit near zero is still a sum of large terms, and has their rounding error

# The share of sampled tokens that rounding may move across the cut of top-k or top-p.
_EXCLUDED_SHARE_16_BIT = 0.02
_EXCLUDED_SHARE_32_BIT = 0.001


@dataclass(frozen=True)
class Answer:
    """A prompt, and the tokens that the decoder wrote after it."""

    prompt: list[int]
    token_ids: list[int]


@dataclass(frozen=True)
class AuditSamples:
    """The answers to audit."""

    greedy: list[Answer]
    sampled: list[Answer]
    sampling: SamplingParams  # of the sampled answers; the greedy ones share its repetition penalty


@dataclass(frozen=True)
class Reference:
    """The model that the answers are checked against."""

    description: str
    # Takes a sequence and a count, and returns the logits [count, vocabulary] of the last positions.
    last_logits: Callable[[list[int], int], Tensor]


@dataclass(frozen=True, kw_only=True)
class GreedyDifference(Difference):
    """Where a greedy answer first leaves the reference's best token, and whether rounding explains it."""

    largest_gap: float  # over the whole answer
    is_near_tie: bool  # every gap of the answer is within rounding


@dataclass(frozen=True, kw_only=True)
class GreedyTest:
    """Says whether every greedy token is the reference's best, up to rounding."""

    passed: bool
    num_answers: int
    num_equal: int
    num_tokens: int
    differences: list[GreedyDifference]


@dataclass(frozen=True, kw_only=True)
class SamplingTest:
    """Says whether the sampled tokens fit the reference's distribution."""

    passed: bool
    temperature: float
    top_k: int | None
    top_p: float | None
    repetition_penalty: float
    num_tokens: int
    num_excluded: int  # tokens that top-k or top-p should have ruled out
    p_value: float
    level: float  # the test fails at or below this p-value
    power: float  # the share of simulated faulty decoders that the test fails
    power_against: str  # their fault


@dataclass(frozen=True, kw_only=True)
class Audit(DrafterWithShape):
    """The outcome of both tests, for one drafter and shape."""

    reference: str
    passed: bool
    greedy: GreedyTest
    sampling: SamplingTest


def transformers_reference(model: Any) -> Reference:
    """Makes a reference of an unmodified transformers model."""
    can_trim_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def last_logits(sequence: list[int], count: int) -> Tensor:
        input_ids = torch.tensor([sequence], device=model.device)
        options = {"logits_to_keep": count} if can_trim_logits else {}
        return model(input_ids=input_ids, use_cache=False, **options).logits[0, -count:]

    return Reference("the unmodified transformers model", last_logits)


def sharded_reference(target: ModelRunner) -> Reference:
    """Makes a reference of a sharded target, of which no rank can hold a second copy. Its layers are unmodified."""

    def last_logits(sequence: list[int], count: int) -> Tensor:
        return target(target.tensor(sequence)[None], logits_at=slice(-count, None)).logits[0]

    return Reference("the sharded target, run with no cache", last_logits)


@torch.inference_mode()
def run_audit(audited: DrafterWithShape, samples: AuditSamples, reference: Reference, dtype: torch.dtype) -> Audit:
    """Runs the greedy test and the sampling test. `dtype` is the target's, and sets the tolerance for rounding."""
    greedy = _greedy_test(samples.greedy, samples.sampling, reference, dtype)
    sampling = _sampling_test(samples.sampled, samples.sampling, reference, dtype)
    return Audit(
        name=audited.name,
        method=audited.method,
        step=audited.step,
        draft_shape=audited.draft_shape,
        reference=reference.description,
        passed=greedy.passed and sampling.passed,
        greedy=greedy,
        sampling=sampling,
    )


def _greedy_test(
    answers: Sequence[Answer], sampling: SamplingParams, reference: Reference, dtype: torch.dtype
) -> GreedyTest:
    """Compares every token with the reference's best one in its context, also after a first difference."""
    differences = []
    for index, answer in enumerate(answers):
        logits = _reference_logits(reference, answer, sampling)
        tokens = torch.tensor(answer.token_ids)
        best = logits.max(-1)
        differing_positions = (best.indices != tokens).nonzero()[:, 0].tolist()
        if not differing_positions:
            continue

        gaps = best.values - logits.gather(1, tokens[:, None])[:, 0]
        difference = GreedyDifference(
            prompt=index,
            position=differing_positions[0],
            logit_gap=float(gaps[differing_positions[0]]),
            largest_gap=float(gaps.max()),
            is_near_tie=bool((gaps <= _rounding_tolerance(logits, dtype)).all()),
        )
        differences.append(difference)

    return GreedyTest(
        passed=all(difference.is_near_tie for difference in differences),
        num_answers=len(answers),
        num_equal=len(answers) - len(differences),
        num_tokens=sum(len(answer.token_ids) for answer in answers),
        differences=differences,
    )


def _sampling_test(
    answers: Sequence[Answer], sampling: SamplingParams, reference: Reference, dtype: torch.dtype
) -> SamplingTest:
    """Maps each sampled token to a number in [0, 1], and tests those numbers for uniformity.

    They are independent and uniform if every token came from the reference's distribution in its context.
    """
    generator = torch.Generator().manual_seed(0)
    observed = []  # [answer tokens, 1] for each answer
    simulated = []  # [answer tokens, simulations] for each answer
    num_excluded = 0
    for answer in answers:
        logits = _reference_logits(reference, answer, sampling)
        tokens = torch.tensor(answer.token_ids)[:, None]
        sorted_logits, sorted_ids = _warp(logits, sampling).double().sort(descending=True, stable=True)
        probabilities = sorted_logits.softmax(-1)
        token_ranks = (sorted_ids == tokens).nonzero()[:, 1:]

        lowest_kept_logits = logits.gather(1, sorted_ids).masked_fill(sorted_logits.isneginf(), torch.inf).amin(-1)
        is_excluded = logits.gather(1, tokens)[:, 0] < lowest_kept_logits - _rounding_tolerance(logits, dtype)
        num_excluded += int(is_excluded.sum())

        colder_probabilities = (sorted_logits / _SIMULATED_TEMPERATURE_FACTOR).softmax(-1)
        simulated_ranks = colder_probabilities.multinomial(_NUM_SIMULATIONS, replacement=True, generator=generator)
        observed.append(_to_uniform(probabilities, token_ranks, generator))
        simulated.append(_to_uniform(probabilities, simulated_ranks, generator))

    num_tokens = sum(len(answer.token_ids) for answer in answers)
    p_value = float(_uniformity_p_values(torch.cat(observed)))
    simulated_p_values = _uniformity_p_values(torch.cat(simulated))

    # A few tokens that top-k or top-p exclude hardly move the p-value, so they are counted too.
    excluded_share = _EXCLUDED_SHARE_16_BIT if dtype.itemsize == 2 else _EXCLUDED_SHARE_32_BIT
    max_excluded = 1 + num_tokens * excluded_share
    return SamplingTest(
        passed=p_value > _SIGNIFICANCE_LEVEL and num_excluded <= max_excluded,
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        repetition_penalty=sampling.repetition_penalty,
        num_tokens=num_tokens,
        num_excluded=num_excluded,
        p_value=p_value,
        level=_SIGNIFICANCE_LEVEL,
        power=float((simulated_p_values <= _SIGNIFICANCE_LEVEL).double().mean()),
        power_against=f"sampling at {_SIMULATED_TEMPERATURE_FACTOR:g} times the temperature",
    )


def _reference_logits(reference: Reference, answer: Answer, sampling: SamplingParams) -> Tensor:
    """Returns the logits [answer tokens, vocabulary] that predict the answer, after the repetition penalty."""
    sequence = answer.prompt + answer.token_ids
    logits = reference.last_logits(sequence[:-1], len(answer.token_ids)).float().cpu()
    if sampling.repetition_penalty == 1:
        return logits

    penalise = transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
    input_ids = torch.tensor([sequence])
    rows = [penalise(input_ids[:, : len(answer.prompt) + index], row[None]) for index, row in enumerate(logits)]
    return torch.cat(rows)


def _warp(logits: Tensor, sampling: SamplingParams) -> Tensor:
    """Applies temperature, top-k and top-p, as transformers' `generate` does."""
    warpers = transformers.LogitsProcessorList([transformers.TemperatureLogitsWarper(float(sampling.temperature))])
    if sampling.top_k:
        warpers.append(transformers.TopKLogitsWarper(sampling.top_k))
    if sampling.top_p:
        warpers.append(transformers.TopPLogitsWarper(sampling.top_p))
    return warpers(None, logits)  # none of them reads the input ids


def _rounding_tolerance(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns, for each position, the largest gap between two logits that rounding can explain."""
    relative_tolerance = max(_ROUNDING_STEPS * torch.finfo(dtype).eps, _MIN_RELATIVE_TOLERANCE)
    return relative_tolerance * logits.amax(-1).abs().clamp(min=_MIN_LOGIT_SCALE)


def _to_uniform(sorted_probabilities: Tensor, ranks: Tensor, generator: torch.Generator) -> Tensor:
    """Maps each token, given by its rank, to the mass of all likelier tokens plus a random part of its own."""
    token_mass = sorted_probabilities.gather(1, ranks)
    cumulative_mass = sorted_probabilities.cumsum(-1).gather(1, ranks)
    return cumulative_mass - token_mass * torch.rand(ranks.shape, generator=generator, dtype=token_mass.dtype)


def _uniformity_p_values(values: Tensor) -> Tensor:
    """Runs the Kolmogorov-Smirnov test on each column, by the Dvoretzky-Kiefer-Wolfowitz bound (valid at any size)."""
    count = len(values)
    midpoints = (torch.arange(count, dtype=values.dtype)[:, None] + 0.5) / count
    distances = (values.sort(0).values - midpoints).abs().amax(0) + 0.5 / count
    return (math.log(2) - 2 * count * distances**2).exp().clamp(max=1)
