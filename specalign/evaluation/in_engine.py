"""Measures an export in the user's running engine, so that the report can show it beside specalign's decoder."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tqdm import tqdm

from specalign.decoding.request_stats import RequestStats
from specalign.decoding.shapes import NO_DRAFT, DraftShape
from specalign.drafters.stored import StoredDrafter
from specalign.engines.connection import RequestRefused
from specalign.engines.meters import MetricsClient
from specalign.evaluation.figures import result_from_stats
from specalign.evaluation.results import PLAIN_ID, DrafterId, Result
from specalign.evaluation.workload import Workload
from specalign.utils.errors import require

log = logging.getLogger(__name__)

_WARM_UP_TOKENS = 8

# How far the engine's mean draft length may be from the expected one, without a warning.
_MIN_DEPTH_SHARE = 0.8  # the last rounds of an answer may be short
_DEPTH_TOLERANCE = 0.1


@dataclass
class EngineAnswers:
    """The servers' answers to the prompts that neither of them refused."""

    prompt_indices: list[int] = field(default_factory=list)
    drafted: list[RequestStats] = field(default_factory=list)
    plain: list[RequestStats] = field(default_factory=list)  # empty if there is no plain server


@dataclass(frozen=True)
class EngineBenchmark:
    """Benchmarks a server that drafts with an export and, optionally, one that serves the same target alone."""

    export: StoredDrafter
    shape: DraftShape  # the one that the drafting server was started with
    drafting: MetricsClient
    plain: MetricsClient | None

    def collect_answers(self, workload: Workload) -> EngineAnswers:
        """Sends every prompt to each server. The two take turns to go first, as specalign's decoders do."""
        servers = [self.drafting, self.plain] if self.plain else [self.drafting]
        for server in servers:
            with suppress(RequestRefused):
                self._request(server, workload, prompt_index=0, max_new_tokens=_WARM_UP_TOKENS)

        answers = EngineAnswers()
        for index in tqdm(range(len(workload.prompts)), desc=f"evaluate in {self.drafting.engine}", unit="answer"):
            order = servers if index % 2 == 0 else servers[::-1]
            try:
                replies = {server: self._request(server, workload, index, workload.max_new_tokens) for server in order}
            except RequestRefused as error:
                log.warning("Prompt %d is left out of the engine's figures: %s", index + 1, error)
                continue

            answers.prompt_indices.append(index)
            answers.drafted.append(replies[self.drafting])
            if self.plain:
                answers.plain.append(replies[self.plain])

        require(answers.prompt_indices, f"{self.drafting.url} refused every prompt.")
        self._check_drafting(answers)
        return answers

    def results(self, answers: EngineAnswers, workload: Workload, specalign_plain: Result) -> list[Result]:
        """Returns the plain server's result, if there is one, and then the drafting server's.

        `specalign_plain` is plain decoding in specalign's decoder, on the same workload.
        """
        is_greedy = workload.sampling.is_greedy
        expected_digests = [specalign_plain.per_prompt[index].answer for index in answers.prompt_indices]

        def result_of(drafter: DrafterId, shape: DraftShape, stats: list[RequestStats]) -> Result:
            setup = workload.setup(drafter, shape, backend=self.drafting.engine)
            result = result_from_stats(setup, stats, answers.plain, is_greedy)
            if not is_greedy:
                return result
            digests = [counts.answer for counts in result.per_prompt]
            matches = [digest == expected for digest, expected in zip(digests, expected_digests, strict=True)]
            return replace(result, matches_specalign=sum(matches) / len(matches))

        results = []
        if answers.plain:
            results.append(result_of(PLAIN_ID, NO_DRAFT, answers.plain))
        exported = DrafterId(name=self.export.name, method=self.export.method, step=self.export.step)
        results.append(result_of(exported, self.shape, answers.drafted))
        return results

    def _request(
        self, server: MetricsClient, workload: Workload, prompt_index: int, max_new_tokens: int
    ) -> RequestStats:
        return server.answer(
            workload.prompts[prompt_index],
            max_new_tokens=max_new_tokens,
            sampling=workload.sampling,
            stop_ids=workload.stop_ids,
            seed=workload.seed + prompt_index,
            shape=self.shape,
        )

    def _check_drafting(self, answers: EngineAnswers) -> None:
        """Checks that only the drafting server drafts, and warns if its drafts are not of the expected length."""
        num_drafted = sum(answer.offered for answer in answers.drafted)
        require(num_drafted, f"{self.drafting.url} drafted nothing. Start it as the card in {self.export.folder} says.")
        require(
            not any(answer.offered for answer in answers.plain),
            "The server at eval.server.plain_url drafts too. Start that one without a drafter.",
        )

        mean_depth = num_drafted / sum(answer.num_rounds for answer in answers.drafted)
        lowest = _MIN_DEPTH_SHARE * self.shape.depth - _DEPTH_TOLERANCE
        highest = self.shape.depth + _DEPTH_TOLERANCE
        if not lowest <= mean_depth <= highest:
            log.warning(
                "The engine drafted %.1f tokens a round, and is compared with %s. If it was not started as the card "
                "says, give eval.server.draft_shape.",
                mean_depth,
                self.shape,
            )
