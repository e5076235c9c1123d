"""One drafter against plain decoding, by batch size and context length."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, cycle, groupby, islice, product
from typing import Any

from tqdm import tqdm

from specalign.decoding.loop import Decoder
from specalign.decoding.request_stats import RequestStats, request_stats
from specalign.decoding.sequence import Request, RequestOutput
from specalign.decoding.shapes import DraftShape
from specalign.engines.registry import OWN_DECODER
from specalign.evaluation.comparison import PLAIN, Candidate, Workload
from specalign.evaluation.figures import tallied_figures
from specalign.evaluation.results import Result, label
from specalign.evaluation.timing import without_captures
from specalign.target.runner import ModelRunner

log = logging.getLogger(__name__)

_LEAST_BATCHES, _WARM_UP_TOKENS = 3, 8
_FIGURES = ("acceptance_rate", "accepted_length", "tokens_per_second", "speedup", "end_to_end_speedup")


def sweep(
    target: ModelRunner,
    candidate: Candidate,
    shapes: Sequence[DraftShape],
    workload: Workload,
    batch_sizes: Sequence[int],
    context_lengths: Sequence[int],
) -> list[Result]:
    if target.tree_unsupported_reason and max(batch_sizes, default=1) > 1:
        log.warning(
            "%s takes no batches, so only contexts are swept: %s.", target.source.name, target.tree_unsupported_reason
        )
        batch_sizes = [1]
    proposer, results = candidate.load(target), []
    contenders = [(PLAIN, Decoder(target)), *((candidate, Decoder(target, proposer, shape)) for shape in shapes)]
    lengths: Sequence[int | None] = sorted(set(context_lengths)) or [None]
    for length, size in tqdm(list(product(lengths, sorted(set(batch_sizes)) or [1])), "sweep", unit="condition"):
        answers = _race([decoder for _, decoder in contenders], _batches(workload, size, length))
        tallies = [[_as_one(batch) for batch in batches] for batches in answers]
        for (who, decoder), own, batches in zip(contenders, tallies, answers, strict=True):
            figures = tallied_figures(own, tallies[0], workload.sampling.is_greedy)
            kept = [*_FIGURES, *(f"{key}_interval" for key in _FIGURES), "verdict", "matches_plain"]
            passes = [1 / rows for answer in chain(*batches) for rows in answer.batch_sizes]
            results.append(
                workload.label(who.name, who.method, who.step, decoder.shape, OWN_DECODER)
                | {"batch_size": size, "context_length": length, "num_batches": len(batches)}
                | {"mean_rows": len(passes) / sum(passes) if passes else None}
                | {key: figures[key] for key in kept}
            )
    return results


def _batches(workload: Workload, size: int, length: int | None) -> list[list[Request]]:
    """Prompts are used again where there are too few."""
    prompts, options = workload.prompts, (workload.max_new_tokens, workload.sampling, workload.stop_ids)
    jobs = [
        Request(_lengthened(prompts, index % len(prompts), length), *options, workload.seed + index)
        for index in range(size * max(_LEAST_BATCHES, len(prompts) // size))
    ]
    return [jobs[start : start + size] for start in range(0, len(jobs), size)]


def _lengthened(prompts: Sequence[list[int]], index: int, length: int | None) -> list[int]:
    """The other prompts come before it, as earlier turns would. A longer one keeps its end."""
    if length is None:
        return prompts[index]
    others = [*prompts[index + 1 :], *prompts[:index]] or prompts
    return [*islice(cycle(chain(*others)), max(0, length - len(prompts[index]))), *prompts[index]][-length:]


def _race(decoders: Sequence[Decoder], batches: Sequence[list[Request]]) -> list[list[list[RequestOutput]]]:
    """For each decoder and batch, the answers. The decoders take turns, in rotating order."""
    answers: list[list[list[RequestOutput]]] = [[] for _ in decoders]
    for decoder in decoders:
        short = [Request(job.prompt[-_WARM_UP_TOKENS:], _WARM_UP_TOKENS, job.sampling) for job in batches[0]]
        decoder.decode_all(short, len(short))
        decoder.policy.reset()
    for index, jobs in enumerate(batches):
        for turn in range(len(decoders)):
            slot = (index + turn) % len(decoders)
            answers[slot].append(without_captures(partial(decoders[slot].decode_all, jobs, len(jobs))))
    return answers


def _as_one(batch: Sequence[RequestOutput]) -> RequestStats:
    """A batch as if it were one answer, since its rows share their time."""
    rows = [request_stats(answer) for answer in batch]
    token_ids = rows[0].token_ids[:1] + [token for row in rows for token in row.token_ids[1:]]
    keys = "num_rounds", "offered", "accepted", "prefill_seconds"
    sums = {key: sum(getattr(row, key) for row in rows) for key in keys}
    seconds = sum(
        each / size for answer in batch for each, size in zip(answer.round_seconds, answer.batch_sizes, strict=True)
    )
    return RequestStats(token_ids, **sums, decode_seconds=seconds)


def findings(results: Sequence[Result]) -> Iterator[str]:
    """For each shape and context, the batch size at which speculation stops paying."""

    def condition(result: Result) -> Any:
        return result["draft_shape"], result["context_length"] or 0

    drafted = sorted((result for result in results if result["method"] != "plain"), key=condition)
    for (shape, length), group in groupby(drafted, condition):
        by_size = list(group)
        paying = [result["batch_size"] for result in by_size if result["verdict"] == "faster"]
        beyond = [result for result in by_size if result["batch_size"] > max(paying, default=0)]
        subject = f"{label(by_size[0])} as {shape}" + f", with prompts of {length} tokens," * bool(length)
        if not beyond:
            yield f"{subject} still pays at batch size {paying[-1]}, the largest tried."
            continue
        there = "slower than plain decoding" if beyond[0]["verdict"] == "slower" else "not clearly faster"
        turn = "stops paying" if paying else "does not pay even"
        yield f"{subject} {turn} at batch size {beyond[0]['batch_size']}, where it is {there}."
