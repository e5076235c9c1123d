"""Measures drafters against plain decoding, in specalign's decoder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tqdm import tqdm

from specalign.decoding.loop import Decoder
from specalign.decoding.request import RequestOutput
from specalign.decoding.shapes import DraftShape
from specalign.evaluation.breakdowns import Breakdown
from specalign.evaluation.exactness import first_differences
from specalign.evaluation.figures import accepted_length_gain, result_from_outputs, with_estimated_speed, without_times
from specalign.evaluation.replay import Recording
from specalign.evaluation.results import Result
from specalign.evaluation.timing import benchmark_interleaved
from specalign.evaluation.workload import PLAIN, Candidate, Workload
from specalign.target.runner import ModelRunner
from specalign.utils.memory import release_memory


@dataclass(frozen=True)
class _Measurement:
    """The outputs of one candidate at one shape, and those of plain decoding that they are compared with."""

    candidate: Candidate
    shape: DraftShape
    outputs: list[RequestOutput]
    plain: list[RequestOutput]


def compare(target: ModelRunner, candidates: Sequence[Candidate], workload: Workload, max_loaded: int) -> list[Result]:
    """Returns one result for plain decoding, and then one for each candidate and shape.

    At most `max_loaded` drafters are in memory at once, and each such group is timed against a plain run of its own.
    Plain decoding is replayed only if every candidate is.
    """
    live = [candidate for candidate in candidates if not candidate.is_replayed]
    replayed = [candidate for candidate in candidates if candidate.is_replayed]
    if not live:
        replayed.insert(0, replace(PLAIN, is_replayed=True))

    measurements = _decode_live(target, live, workload, max_loaded)
    measurements += _replay(target, replayed, workload, max_loaded)

    # Plain decoding comes first, and then the candidates in their given order.
    order = {candidate: index for index, candidate in enumerate(candidates)}
    measurements.sort(key=lambda measurement: order.get(measurement.candidate, -1))
    return _results(target, measurements, workload)


def _decode_live(
    target: ModelRunner, candidates: Sequence[Candidate], workload: Workload, max_loaded: int
) -> list[_Measurement]:
    measurements = []
    for start in range(0, len(candidates), max_loaded):
        group = [PLAIN, *candidates[start : start + max_loaded]]
        plain, *drafted = _decode_group(target, group, workload)
        if start == 0:
            measurements.append(plain)  # only the first group's is reported
        measurements += drafted
    return measurements


def _decode_group(target: ModelRunner, group: Sequence[Candidate], workload: Workload) -> list[_Measurement]:
    """Loads and decodes with a group whose first candidate is plain decoding."""
    decoders = _load_decoders(target, group)
    outputs_by_decoder = benchmark_interleaved(
        list(decoders.values()),
        workload.prompts,
        max_new_tokens=workload.max_new_tokens,
        sampling=workload.sampling,
        stop_ids=workload.stop_ids,
        seed=workload.seed,
        title=f"evaluate on {workload.dataset}",
        process_group=workload.process_group,
        warm_up=workload.is_timed,
    )
    return [
        _Measurement(candidate, shape, outputs, plain=outputs_by_decoder[0])
        for (candidate, shape), outputs in zip(decoders, outputs_by_decoder, strict=True)
    ]


def _replay(
    target: ModelRunner, candidates: Sequence[Candidate], workload: Workload, max_loaded: int
) -> list[_Measurement]:
    recording = Recording(
        target,
        workload.prompts,
        max_new_tokens=workload.max_new_tokens,
        sampling=workload.sampling,
        stop_ids=workload.stop_ids,
        batch_size=workload.replay_batch_size,
        process_group=workload.process_group,
    )
    measurements = []
    for start in range(0, len(candidates), max_loaded):
        measurements += _replay_group(target, candidates[start : start + max_loaded], workload, recording)
    return measurements


def _replay_group(
    target: ModelRunner, group: Sequence[Candidate], workload: Workload, recording: Recording
) -> list[_Measurement]:
    decoders = _load_decoders(target, group)
    recording.include([layer_id for decoder in decoders.values() for layer_id in decoder.aux_layer_ids])

    progress = tqdm(
        list(decoders),
        desc=f"replay on {workload.dataset}",
        unit="drafter",
        mininterval=1,
        disable=not workload.process_group.is_main,
    )
    measurements = []
    for candidate, shape in progress:
        # Popped, so that a drafter's memory is freed once it has been replayed.
        proposers = decoders.pop((candidate, shape)).policy.proposers
        outputs = recording.replay(next(iter(proposers), None), shape)
        measurements.append(_Measurement(candidate, shape, outputs, plain=outputs))
    return measurements


def _load_decoders(target: ModelRunner, group: Sequence[Candidate]) -> dict[tuple[Candidate, DraftShape], Decoder]:
    """Loads each candidate once, and builds a decoder for each of its shapes that it can draft."""
    decoders = {}
    for candidate in group:
        proposer = candidate.load(target)
        release_memory()

        drafts_trees = proposer is not None and proposer.drafts_trees
        for shape in candidate.shapes:
            if drafts_trees or not shape.is_tree:
                decoder = Decoder(target, proposer, shape)
                # The decoder cuts a shape to the drafter's depth, so two shapes may become one.
                decoders[candidate, decoder.shape] = decoder
    return decoders


def _results(target: ModelRunner, measurements: Sequence[_Measurement], workload: Workload) -> list[Result]:
    """Builds the result of each measurement, and adds the figures that come from other measurements."""
    at_first_shape: dict[Candidate, _Measurement] = {}
    for measurement in measurements:
        at_first_shape.setdefault(measurement.candidate, measurement)

    results = []
    chain_acceptance: dict[Candidate, list[float | None] | None] = {}
    for measurement in measurements:
        candidate = measurement.candidate
        result = _result(target, measurement, workload)

        # A tree or an adaptive shape repeats the figures of the candidate's latest fixed chain.
        if measurement.shape.has_constant_size and not measurement.shape.is_tree:
            chain_acceptance[candidate] = result.acceptance_by_position
        result = replace(result, chain_acceptance_by_position=chain_acceptance.get(candidate))

        if candidate.untrained in at_first_shape and measurement is at_first_shape[candidate]:
            gain = accepted_length_gain(measurement.outputs, at_first_shape[candidate.untrained].outputs)
            result = replace(result, accepted_length_gain=gain.value, accepted_length_gain_interval=gain.interval)
        results.append(result)

    return [with_estimated_speed(result, results) for result in results]


def _result(target: ModelRunner, measurement: _Measurement, workload: Workload) -> Result:
    candidate = measurement.candidate
    is_timed = workload.is_timed and not candidate.is_replayed
    # A replay follows the target's tokens, so comparing it with them would prove nothing.
    should_equal_plain = workload.sampling.is_greedy and not candidate.is_replayed

    setup = workload.setup(candidate.drafter_id, measurement.shape)
    result = result_from_outputs(setup, measurement.outputs, measurement.plain, is_greedy=should_equal_plain)
    if not is_timed:
        result = without_times(result)

    differences = None
    if should_equal_plain:
        differences = first_differences(target, workload.prompts, measurement.outputs, measurement.plain)

    breakdown = Breakdown(workload.prompts, measurement.outputs, plain=measurement.plain if is_timed else None)
    return replace(
        result,
        replayed=candidate.is_replayed,
        differences=differences,
        by_category=breakdown.by_category(workload.categories),
        by_context_length=breakdown.by_context_length(),
        by_trained_length=breakdown.by_trained_length(candidate.trained_length) if candidate.trained_length else None,
    )
