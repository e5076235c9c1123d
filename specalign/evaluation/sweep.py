"""Measures one drafter against plain decoding over a grid of batch sizes and context lengths."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tqdm import tqdm

from specalign.decoding.loop import Decoder
from specalign.decoding.request_stats import RequestStats, request_stats
from specalign.decoding.sequence import Request, RequestOutput
from specalign.decoding.shapes import DraftShape
from specalign.evaluation.figures import compute_figures
from specalign.evaluation.results import PLAIN_ID, SweepResult
from specalign.evaluation.timing import rotated_order, without_captures
from specalign.evaluation.workload import Candidate, Workload
from specalign.target.runner import ModelRunner

log = logging.getLogger(__name__)

_MIN_BATCHES = 3  # at each point of the grid, since the intervals are over batches
_WARM_UP_TOKENS = 8  # the length of a warm-up request's prompt, and of its answer

BatchOutputs = list[RequestOutput]


def sweep(
    target: ModelRunner,
    candidate: Candidate,
    shapes: Sequence[DraftShape],
    workload: Workload,
    batch_sizes: Sequence[int],
    context_lengths: Sequence[int],
) -> list[SweepResult]:
    """Returns, at each point of the grid, a result for plain decoding and one for each shape.

    With no batch sizes the batch size is 1. With no context lengths the prompts stay as they are.
    """
    proposer = candidate.load(target)
    decoders = [Decoder(target)]
    decoders += [Decoder(target, proposer, shape) for shape in shapes]

    reason = decoders[-1].batch_unsupported_reason
    if reason and max(batch_sizes, default=1) > 1:
        log.warning("%s takes no batches, so only contexts are swept: %s.", target.source.name, reason)
        batch_sizes = [1]

    lengths: Sequence[int | None] = sorted(set(context_lengths)) or [None]
    sizes = sorted(set(batch_sizes)) or [1]
    grid = list(itertools.product(lengths, sizes))

    results = []
    for context_length, batch_size in tqdm(grid, desc="sweep", unit="condition"):
        results += _measure_point(decoders, candidate, workload, batch_size, context_length)
    return results


def _measure_point(
    decoders: Sequence[Decoder], candidate: Candidate, workload: Workload, batch_size: int, context_length: int | None
) -> list[SweepResult]:
    """Measures one point of the grid. The first decoder is plain decoding, and the others draft with `candidate`."""
    batches = _make_batches(workload, batch_size, context_length)
    outputs = _decode_interleaved(decoders, batches)
    stats = [[_batch_stats(batch) for batch in decoder_outputs] for decoder_outputs in outputs]

    results = []
    for index, decoder in enumerate(decoders):
        drafter = PLAIN_ID if index == 0 else candidate.drafter_id
        setup = replace(workload.setup(drafter, decoder.shape), batch_size=batch_size)
        figures = compute_figures(stats[index], plain=stats[0], is_greedy=workload.sampling.is_greedy)
        result = SweepResult(
            **vars(setup),
            **vars(figures),
            context_length=context_length,
            num_batches=len(batches),
            mean_rows=_mean_sequences_per_pass(outputs[index]),
        )
        results.append(result)
    return results


def _make_batches(workload: Workload, batch_size: int, context_length: int | None) -> list[list[Request]]:
    """Splits the prompts into full batches, and repeats them if there are too few."""
    prompts = workload.prompts
    num_batches = max(_MIN_BATCHES, len(prompts) // batch_size)
    requests = [
        Request(
            prompt=_prompt_of_length(prompts, index % len(prompts), context_length),
            max_new_tokens=workload.max_new_tokens,
            sampling=workload.sampling,
            stop_ids=workload.stop_ids,
            seed=workload.seed + index,
        )
        for index in range(num_batches * batch_size)
    ]
    return [requests[start : start + batch_size] for start in range(0, len(requests), batch_size)]


def _prompt_of_length(prompts: Sequence[list[int]], index: int, length: int | None) -> list[int]:
    """Pads a prompt on the left with the other prompts, as earlier turns would. One that is too long keeps its end."""
    prompt = prompts[index]
    if length is None:
        return prompt

    other_prompts = [*prompts[index + 1 :], *prompts[:index]] or prompts
    other_tokens = itertools.cycle(itertools.chain.from_iterable(other_prompts))
    padding = list(itertools.islice(other_tokens, max(0, length - len(prompt))))
    return (padding + prompt)[-length:]


def _decode_interleaved(decoders: Sequence[Decoder], batches: Sequence[list[Request]]) -> list[list[BatchOutputs]]:
    """Returns the outputs by decoder and then by batch. The decoders take turns, in rotating order."""
    for decoder in decoders:
        short_requests = [
            Request(request.prompt[-_WARM_UP_TOKENS:], _WARM_UP_TOKENS, request.sampling) for request in batches[0]
        ]
        decoder.decode_all(short_requests, len(short_requests))
        decoder.policy.reset()

    outputs: list[list[BatchOutputs]] = [[] for _ in decoders]
    for batch_index, requests in enumerate(batches):
        for decoder_index in rotated_order(len(decoders), first=batch_index):
            decode = partial(decoders[decoder_index].decode_all, requests, len(requests))
            outputs[decoder_index].append(without_captures(decode))
    return outputs


def _batch_stats(batch: BatchOutputs) -> RequestStats:
    """Sums a batch as if it were one request, since its sequences share their time."""
    stats = [request_stats(output) for output in batch]

    # The figures take the first token for the prefill's, so only one prefill token is kept.
    token_ids = stats[0].token_ids[:1]
    for request in stats:
        token_ids += request.token_ids[1:]

    # Every sequence of a round records that round's whole time.
    shares_of_rounds = [
        seconds / batch_size
        for output in batch
        for seconds, batch_size in zip(output.round_seconds, output.batch_sizes, strict=True)
    ]
    return RequestStats(
        token_ids=token_ids,
        num_rounds=sum(request.num_rounds for request in stats),
        offered=sum(request.offered for request in stats),
        accepted=sum(request.accepted for request in stats),
        prefill_seconds=sum(request.prefill_seconds for request in stats),
        decode_seconds=sum(shares_of_rounds),
    )


def _mean_sequences_per_pass(batches: Sequence[BatchOutputs]) -> float | None:
    # A pass over n sequences is recorded by each of them, so the reciprocals add up to the number of passes.
    batch_sizes = [size for batch in batches for output in batch for size in output.batch_sizes]
    if not batch_sizes:
        return None
    num_passes = sum(1 / size for size in batch_sizes)
    return len(batch_sizes) / num_passes
