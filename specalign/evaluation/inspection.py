"""Decodes a few answers with one drafter: for the audit, for the time of a round, and to show as samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.evaluation.audit import Answer, AuditSamples
from specalign.evaluation.profiling import RoundMilliseconds, profile
from specalign.evaluation.samples import Sample, make_sample
from specalign.evaluation.workload import Candidate, Workload
from specalign.target.runner import ModelRunner

_NUM_SAMPLES = 3  # shown in report.html
_MAX_SAMPLED_ANSWER_TOKENS = 64


@dataclass(frozen=True)
class Inspection:
    """What was decoded with the inspected drafter."""

    audit_samples: AuditSamples
    round_milliseconds: RoundMilliseconds | None
    samples: list[Sample]


def inspect_candidate(
    target: ModelRunner,
    candidate: Candidate,
    shape: DraftShape,
    workload: Workload,
    num_prompts: int,
    num_sampled_tokens: int,
) -> Inspection:
    """Decodes the workload's first prompts greedily, and then by sampling."""
    decoder = Decoder(target, candidate.load(target), shape)
    prompts = workload.prompts[:num_prompts]

    greedy_params = replace(workload.sampling, temperature=0.0)
    profiled = profile(decoder, prompts, workload.max_new_tokens, greedy_params, workload.stop_ids)
    greedy = list(zip(prompts, profiled.outputs, strict=True))

    sampling = audit_sampling(workload.sampling)
    sampled = sample_answers(
        lambda prompt, length, seed: decoder.decode(prompt, length, sampling, workload.stop_ids, seed).token_ids,
        prompts,
        num_sampled_tokens,
        workload.seed,
    )

    greedy_answers = [Answer(prompt, output.token_ids) for prompt, output in greedy]
    return Inspection(
        audit_samples=AuditSamples(greedy=greedy_answers, sampled=sampled, sampling=sampling),
        round_milliseconds=profiled.round_milliseconds if workload.is_timed else None,
        samples=[make_sample(target.source.tokenizer, prompt, output) for prompt, output in greedy[:_NUM_SAMPLES]],
    )


def audit_sampling(sampling: SamplingParams) -> SamplingParams:
    """Returns the parameters of the sampling test: the evaluation's own, at temperature 1 if those are greedy."""
    return replace(sampling, temperature=1.0) if sampling.is_greedy else sampling


def sample_answers(
    decode: Callable[[list[int], int, int], list[int]], prompts: Sequence[list[int]], num_tokens: int, seed: int
) -> list[Answer]:
    """Samples answers to the prompts in turn, until they have `num_tokens` tokens in all.

    `decode` takes a prompt, the most tokens to write, and a seed.
    """
    answers: list[Answer] = []
    num_remaining = num_tokens
    while num_remaining > 0:
        index = len(answers)
        prompt = prompts[index % len(prompts)]
        max_new_tokens = min(num_remaining, _MAX_SAMPLED_ANSWER_TOKENS)
        token_ids = decode(prompt, max_new_tokens, seed + index)
        answers.append(Answer(prompt, token_ids))
        num_remaining -= len(token_ids)
    return answers
