"""Checks our decoder's answers against the target as transformers alone runs it.

The reference reads each answer whole, in one pass with no cache, and its logits go through transformers' own sampling
steps. So it shares no kernel, cache or sampler with the decoder.
"""

import inspect
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import SamplingParams

LEVEL = 0.001  # how often the sampling test fails a sound decoder, at most
_COOLING, _NUM_SIMULATIONS = 0.75, 200
_TOKENS_AN_ANSWER = 64
_SMALLEST_SCALE = 8  # a logit near zero is still a sum of large terms, and has their rounding

Answer = tuple[list[int], list[int]]  # a prompt, and what was written after it
Reference = Callable[[list[int], int], Tensor]  # a text and a count -> the logits [count, vocabulary] that end it


@dataclass(frozen=True)
class AuditSamples:
    greedy: list[Answer]
    sampled: list[Answer]
    sampling: SamplingParams


def stock_reference(model: Any) -> Reference:
    can_trim = "logits_to_keep" in inspect.signature(model.forward).parameters

    def logits(text: list[int], count: int) -> Tensor:
        options = {"logits_to_keep": count} if can_trim else {}
        return model(input_ids=torch.tensor([text], device=model.device), use_cache=False, **options).logits[0, -count:]

    return logits


def draw_samples(
    decoder: Decoder,
    prompts: Sequence[list[int]],
    count: int,
    sampling: SamplingParams,
    stop_ids: Collection[int],
    seed: int,
) -> list[Answer]:
    """Answers of `count` tokens in all."""
    answers: list[Answer] = []
    while count > 0:
        prompt = prompts[len(answers) % len(prompts)]
        decoded = decoder.decode(prompt, min(count, _TOKENS_AN_ANSWER), sampling, stop_ids, seed + len(answers))
        answers.append((prompt, decoded.token_ids))
        count -= len(decoded.token_ids)
    return answers


@torch.inference_mode()
def run_audit(evidence: AuditSamples, reference: Reference, dtype: torch.dtype) -> dict[str, Any]:
    greedy, sampling = _greedy_test(evidence, reference, dtype), _sampling_test(evidence, reference, dtype)
    return {"passed": greedy["passed"] and sampling["passed"], "greedy": greedy, "sampling": sampling}


def _scores(reference: Reference, answer: Answer, sampling: SamplingParams) -> Tensor:
    """[answer tokens, vocabulary]: the logits after the repetition penalty."""
    prompt, tokens = answer
    logits, text = reference(prompt + tokens[:-1], len(tokens)).float().cpu(), torch.tensor([prompt + tokens])
    if sampling.repetition_penalty == 1:
        return logits
    penalise = transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
    return torch.cat([penalise(text[:, : len(prompt) + index], row[None]) for index, row in enumerate(logits)])


def _warped(scores: Tensor, sampling: SamplingParams) -> Tensor:
    """What transformers' `generate` would sample from. These steps do not read the text."""
    steps = [transformers.TemperatureLogitsWarper(float(sampling.temperature))]
    steps += [transformers.TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []
    steps += [transformers.TopPLogitsWarper(sampling.top_p)] if sampling.top_p else []
    return transformers.LogitsProcessorList(steps)(None, scores)


def _rounding(scores: Tensor, dtype: torch.dtype) -> Tensor:
    """For each row, a few steps of the arithmetic's grid at the best logit's size, or room for the order of sums."""
    return max(4 * torch.finfo(dtype).eps, 1e-4) * scores.amax(-1).abs().clamp(min=_SMALLEST_SCALE)


def _greedy_test(evidence: AuditSamples, reference: Reference, dtype: torch.dtype) -> dict[str, Any]:
    """Every token is checked, also those after a first difference."""
    differences = []
    for index, answer in enumerate(evidence.greedy):
        scores, tokens = _scores(reference, answer, evidence.sampling), torch.tensor(answer[1])
        best = scores.max(-1)
        gaps = best.values - scores.gather(1, tokens[:, None])[:, 0]
        allowed = _rounding(scores, dtype)
        if positions := (best.indices != tokens).nonzero()[:, 0].tolist():
            first = {"prompt": index, "position": positions[0], "logit_gap": float(gaps[positions[0]])}
            differences.append(first | {"largest_gap": float(gaps.max()), "is_near_tie": bool((gaps <= allowed).all())})
    return {
        "passed": all(difference["is_near_tie"] for difference in differences),
        "num_answers": len(evidence.greedy),
        "num_equal": len(evidence.greedy) - len(differences),
        "num_tokens": sum(len(tokens) for _, tokens in evidence.greedy),
        "differences": differences,
    }


def _sampling_test(evidence: AuditSamples, reference: Reference, dtype: torch.dtype) -> dict[str, Any]:
    """Each token becomes the mass of all likelier ones, plus a random part of its own.

    Those numbers are independent and uniform if every token came from the reference's distribution in its context.
    """
    generator, observed, simulated = torch.Generator().manual_seed(0), [], []
    num_excluded = 0

    def uniforms(probabilities: Tensor, ranks: Tensor) -> Tensor:
        own, through = probabilities.gather(1, ranks), probabilities.cumsum(-1).gather(1, ranks)
        return through - own * torch.rand(ranks.shape, generator=generator, dtype=own.dtype)

    for answer in evidence.sampled:
        whole, tokens = _scores(reference, answer, evidence.sampling), torch.tensor(answer[1])[:, None]
        scores, order = _warped(whole, evidence.sampling).double().sort(descending=True, stable=True)
        probabilities, ranks = scores.softmax(-1), (order == tokens).nonzero()[:, 1:]
        lowest_kept = whole.gather(1, order).masked_fill(scores.isneginf(), torch.inf).amin(-1)
        num_excluded += int((whole.gather(1, tokens)[:, 0] < lowest_kept - _rounding(whole, dtype)).sum())
        cooled = (scores / _COOLING).softmax(-1).multinomial(_NUM_SIMULATIONS, replacement=True, generator=generator)
        observed.append(uniforms(probabilities, ranks))
        simulated.append(uniforms(probabilities, cooled))
    p_value, num_tokens = float(_p_values(torch.cat(observed))), sum(map(len, observed))
    # A few tokens that top-k or top-p exclude hardly move that test. Rounding seldom moves the cut past a token.
    num_forgiven = 1 + num_tokens * (0.02 if dtype.itemsize == 2 else 0.001)
    return {
        "passed": p_value > LEVEL and num_excluded <= num_forgiven,
        **asdict(evidence.sampling),
        "num_tokens": num_tokens,
        "num_excluded": num_excluded,
        "p_value": p_value,
        "level": LEVEL,
        "power": float((_p_values(torch.cat(simulated)) <= LEVEL).double().mean()),
        "power_against": f"sampling at {_COOLING:g} times the temperature",
    }


def _p_values(uniforms: Tensor) -> Tensor:
    """For each column, Kolmogorov and Smirnov's test. The Dvoretzky-Kiefer-Wolfowitz bound holds at any size."""
    count = len(uniforms)
    middles = (torch.arange(count, dtype=uniforms.dtype)[:, None] + 0.5) / count
    distances = (uniforms.sort(0).values - middles).abs().amax(0) + 0.5 / count
    return (math.log(2) - 2 * count * distances**2).exp().clamp(max=1)
