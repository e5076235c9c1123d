"""Measures drafters in the real decoder, beside plain decoding."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tqdm import tqdm

from specalign.decoding.draft import Proposer
from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.sequence import RequestOutput
from specalign.decoding.shapes import NO_DRAFT, DraftShape
from specalign.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from specalign.engines.registry import OWN_DECODER
from specalign.evaluation.breakdowns import breakdowns
from specalign.evaluation.exactness import first_differences
from specalign.evaluation.figures import estimated_speed, figures, gain, without_times
from specalign.evaluation.replay import Recording
from specalign.evaluation.timing import benchmark_interleaved
from specalign.target.runner import ModelRunner
from specalign.utils.memory import release_memory


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    method: str
    step: int | None
    load: Callable[[ModelRunner], Proposer | None]
    shapes: Sequence[DraftShape]  # the first is the chain at which all are compared
    untrained: "Candidate | None" = None  # what it started from
    is_replayed: bool = False
    trained_length: int | None = None


PLAIN = Candidate("plain", "plain", None, lambda _: None, [NO_DRAFT])


@dataclass(frozen=True)
class Workload:
    dataset: str
    prompts: Sequence[list[int]]
    max_new_tokens: int
    sampling: SamplingParams
    stop_ids: Collection[int]
    seed: int
    is_timed: bool = True
    process_group: ProcessGroup = SINGLE_PROCESS
    replay_batch_size: int = 8
    categories: Sequence[str] = ()  # of the prompts

    def label(self, name: str, method: str, step: int | None, shape: DraftShape, backend: str) -> dict[str, Any]:
        """The fields of a result that say what was measured."""
        return {
            "name": name,
            "method": method,
            "step": step,
            "dataset": self.dataset,
            "temperature": self.sampling.temperature,
            "batch_size": 1,
            "draft_shape": str(shape),
            "backend": backend,
        }


@dataclass(frozen=True)
class _Measurement:
    candidate: Candidate
    shape: DraftShape
    outputs: list[RequestOutput]
    plain: list[RequestOutput]


def compare(
    target: ModelRunner, candidates: Sequence[Candidate], workload: Workload, max_loaded: int
) -> list[dict[str, Any]]:
    """One result for plain decoding, and one for each entrant and shape.

    At most `max_loaded` drafters are in memory at once, and each such group is timed against its own plain run.
    Plain decoding is replayed only if every entrant is.
    """
    live, replayed = ([e for e in candidates if e.is_replayed == is_replayed] for is_replayed in (False, True))
    measurements: list[_Measurement] = []
    for start in range(0, len(live), max_loaded):
        group = _measure(target, [PLAIN, *live[start : start + max_loaded]], workload)
        measurements += group[1:] if measurements else group
    measurements += _replay(
        target, replayed if live else [replace(PLAIN, is_replayed=True), *replayed], workload, max_loaded
    )
    places = {candidate: place for place, candidate in enumerate(candidates)}
    measurements.sort(key=lambda measurement: places.get(measurement.candidate, -1))
    chains = {measurement.candidate: measurement.outputs for measurement in reversed(measurements)}

    results: list[dict[str, Any]] = []
    by_position: dict[Candidate, list[float | None]] = {}
    for measurement in measurements:
        candidate, outputs = measurement.candidate, measurement.outputs
        result = workload.label(candidate.name, candidate.method, candidate.step, measurement.shape, OWN_DECODER)
        result["replayed"] = candidate.is_replayed
        # A replay follows the target's text, so comparing the two would prove nothing.
        is_compared = workload.sampling.is_greedy and not candidate.is_replayed
        result |= figures(outputs, measurement.plain, is_compared)
        is_timed = workload.is_timed and not candidate.is_replayed
        result = result if is_timed else without_times(result)
        baseline = measurement.plain if is_timed else None
        result |= breakdowns(workload.prompts, workload.categories, outputs, baseline, candidate.trained_length)
        if is_compared:
            result["differences"] = first_differences(target, workload.prompts, outputs, measurement.plain)
        if measurement.shape.is_fixed and not measurement.shape.is_tree:
            by_position[candidate] = result["acceptance_by_position"]
        result["chain_acceptance_by_position"] = by_position.get(candidate)
        if candidate.untrained in chains and outputs is chains[candidate]:
            result |= gain(outputs, chains[candidate.untrained])
        results.append(result)
    return [result | estimated_speed(result, results) for result in results]


def _decoders(target: ModelRunner, candidates: Sequence[Candidate]) -> dict[tuple[Candidate, DraftShape], Decoder]:
    decoders = {}
    for candidate in candidates:
        proposer = candidate.load(target)
        release_memory()
        for shape in candidate.shapes:
            if not shape.is_tree or (proposer and proposer.drafts_trees):
                decoder = Decoder(target, proposer, shape)
                decoders[candidate, decoder.shape] = decoder
    return decoders


def _replay(
    target: ModelRunner, candidates: Sequence[Candidate], workload: Workload, max_loaded: int
) -> Iterator[_Measurement]:
    options = (
        workload.max_new_tokens,
        workload.sampling,
        workload.stop_ids,
        workload.replay_batch_size,
        workload.process_group,
    )
    recording = Recording(target, workload.prompts, *options)
    for start in range(0, len(candidates), max_loaded):
        decoders = _decoders(target, candidates[start : start + max_loaded])
        recording.include([layer_id for decoder in decoders.values() for layer_id in decoder.aux_layer_ids])
        title, is_hidden = f"replay on {workload.dataset}", not workload.process_group.is_main
        for candidate, shape in tqdm(list(decoders), title, unit="drafter", mininterval=1, disable=is_hidden):
            # Popped, so that this group's drafters are gone before the next group's are loaded.
            outputs = recording.replay(next(iter(decoders.pop((candidate, shape)).policy.proposers), None), shape)
            yield _Measurement(candidate, shape, outputs, outputs)


def _measure(target: ModelRunner, candidates: Sequence[Candidate], workload: Workload) -> list[_Measurement]:
    decoders = _decoders(target, candidates)
    outputs = benchmark_interleaved(
        list(decoders.values()),
        workload.prompts,
        workload.max_new_tokens,
        workload.sampling,
        workload.stop_ids,
        workload.seed,
        f"evaluate on {workload.dataset}",
        workload.process_group,
        warm_up=workload.is_timed,
    )
    return [_Measurement(*key, output, outputs[0]) for key, output in zip(decoders, outputs, strict=True)]
