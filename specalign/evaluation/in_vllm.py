"""Measures one vLLM server that specalign has started: one request at a time, under load, and for the audit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tqdm import tqdm

from specalign.decoding.request_stats import RequestStats
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.engines.completions import completion_request
from specalign.engines.meters import to_stats
from specalign.engines.vllm.engine import VllmEngine
from specalign.engines.vllm.hidden_states import HiddenStateClient
from specalign.engines.vllm.load import measure_under_load
from specalign.engines.vllm.service import Endpoint
from specalign.evaluation.audit import Answer, AuditSamples, Reference
from specalign.evaluation.figures import compute_figures, result_from_stats, without_times
from specalign.evaluation.inspection import audit_sampling, sample_answers
from specalign.evaluation.results import DrafterId, Result, SweepResult
from specalign.evaluation.workload import Workload
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.layerless import LayerlessTarget
from specalign.utils.errors import require

_WARM_UP_TOKENS = 8
_NUM_REPEATS = 3  # at each concurrency, since the intervals are over repeats
_REQUESTS_PER_CLIENT = 2  # in one repeat, so that prefills and decoding mix as they do in service


@dataclass(frozen=True)
class VllmWork:
    """Says what every server is asked."""

    evaluation: Workload
    validation: Workload  # it may have no prompts
    concurrencies: Sequence[int]
    num_audit_prompts: int
    num_audit_tokens: int
    timeout_seconds: float


@dataclass(frozen=True)
class ServerMeasurements:
    """Holds what one server gave. Its figures need the plain server's too."""

    drafter: DrafterId
    shape: DraftShape
    evaluation: list[RequestStats]
    validation: list[RequestStats]
    by_concurrency: dict[int, list[RequestStats]]  # one for each repeat
    audit_samples: AuditSamples | None  # None for the plain server

    def result(self, plain: "ServerMeasurements", work: VllmWork) -> Result:
        return self._result(self.evaluation, plain.evaluation, work.evaluation)

    def validation_result(self, plain: "ServerMeasurements", work: VllmWork) -> Result:
        return self._result(self.validation, plain.validation, work.validation)

    def sweep_result(self, plain: "ServerMeasurements", work: VllmWork, concurrency: int) -> SweepResult:
        setup = work.evaluation.setup(self.drafter, self.shape, VllmEngine.name)
        repeats = self.by_concurrency[concurrency]
        # A repeat's answers are joined, so comparing them would say nothing of any one answer.
        figures = compute_figures(repeats, plain.by_concurrency[concurrency], is_greedy=False)
        return SweepResult(
            **vars(replace(setup, batch_size=concurrency)),
            **vars(figures),
            context_length=None,
            num_batches=len(repeats),
            mean_rows=None,
        )

    def _result(self, answers: list[RequestStats], plain: list[RequestStats], workload: Workload) -> Result:
        setup = workload.setup(self.drafter, self.shape, VllmEngine.name)
        result = result_from_stats(setup, answers, plain, workload.sampling.is_greedy)
        return result if workload.is_timed else without_times(result)


def measure_server(endpoint: Endpoint, drafter: DrafterId, shape: DraftShape, work: VllmWork) -> ServerMeasurements:
    """Does all the work on a server that drafts `shape` with `drafter`, or on the plain one."""
    server = _Server(endpoint, shape, work)
    label = "plain" if drafter.is_plain else f"{drafter.name} as {shape}"

    evaluation = server.one_at_a_time(work.evaluation, label)
    has_rounds = any(len(answer.token_ids) > 2 for answer in evaluation)
    require(
        drafter.is_plain or not has_rounds or any(answer.offered for answer in evaluation),
        f"vLLM drafted nothing with {label}. Its log is {endpoint.log_file}.",
    )
    return ServerMeasurements(
        drafter=drafter,
        shape=shape,
        evaluation=evaluation,
        validation=server.one_at_a_time(work.validation, f"{label}, validation"),
        by_concurrency={concurrency: server.under_load(concurrency) for concurrency in work.concurrencies},
        audit_samples=None if drafter.is_plain else server.audit_samples(evaluation),
    )


def vllm_reference(client: HiddenStateClient, target: LayerlessTarget) -> Reference:
    """Makes the audit's reference of a server that gives hidden states. It reads each answer in one prefill."""

    def last_logits(sequence: list[int], count: int) -> Any:
        states = client.request(sequence, [FINAL_LAYER_ID])[FINAL_LAYER_ID]
        return target.head.logits(target.final_states(states[-count:]))

    return Reference("the target in vLLM with no drafter", last_logits)


class _Server:
    """Sends one server the requests of an evaluation."""

    def __init__(self, endpoint: Endpoint, shape: DraftShape, work: VllmWork) -> None:
        self._model = endpoint.model
        self._shape = shape
        self._work = work
        # A second try would be counted and timed together with the first.
        self._connection = replace(endpoint, retries=0).connect(work.timeout_seconds, max([1, *work.concurrencies]))

    def one_at_a_time(self, workload: Workload, label: str) -> list[RequestStats]:
        if not workload.prompts:
            return []
        self._measure(self._request(workload, index=0) | {"max_tokens": _WARM_UP_TOKENS})
        indices = tqdm(range(len(workload.prompts)), desc=label, unit="answer", mininterval=1)
        return [self._measure(self._request(workload, index)) for index in indices]

    def under_load(self, concurrency: int) -> list[RequestStats]:
        workload = self._work.evaluation
        warm_up = [self._request(workload, index) | {"max_tokens": _WARM_UP_TOKENS} for index in range(concurrency)]
        measure_under_load(self._connection, warm_up, concurrency)

        count = _REQUESTS_PER_CLIENT * concurrency
        repeats = []
        for first in range(0, _NUM_REPEATS * count, count):
            requests = [self._request(workload, index) for index in range(first, first + count)]
            repeats.append(measure_under_load(self._connection, requests, concurrency))
        return repeats

    def audit_samples(self, evaluation: list[RequestStats]) -> AuditSamples:
        workload = self._work.evaluation
        prompts = workload.prompts[: self._work.num_audit_prompts]

        def answer(prompt: list[int], max_new_tokens: int, sampling: SamplingParams, seed: int) -> list[int]:
            request = completion_request(self._model, prompt, max_new_tokens, sampling, workload.stop_ids, seed)
            return self._measure(request).token_ids

        if workload.sampling.is_greedy:
            greedy = [Answer(prompt, stats.token_ids) for prompt, stats in zip(prompts, evaluation, strict=False)]
        else:
            greedy_params = replace(workload.sampling, temperature=0.0)
            greedy = [Answer(prompt, answer(prompt, workload.max_new_tokens, greedy_params, 0)) for prompt in prompts]

        sampling = audit_sampling(workload.sampling)
        sampled = sample_answers(
            lambda prompt, length, seed: answer(prompt, min(length, workload.max_new_tokens), sampling, seed),
            prompts,
            self._work.num_audit_tokens,
            workload.seed,
        )
        return AuditSamples(greedy, sampled, sampling)

    def _request(self, workload: Workload, index: int) -> dict[str, Any]:
        """Returns the request for a prompt. An index beyond the last prompt starts again from the first."""
        prompt = workload.prompts[index % len(workload.prompts)]
        return completion_request(
            self._model, prompt, workload.max_new_tokens, workload.sampling, workload.stop_ids, workload.seed + index
        )

    def _measure(self, request: dict[str, Any]) -> RequestStats:
        return to_stats(VllmEngine().measure(self._connection, request, self._shape))
