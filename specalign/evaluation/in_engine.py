"""Measures an export in the user's running engine, for setting beside our own decoder's result."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from specalign.decoding.request_stats import RequestStats
from specalign.decoding.shapes import NO_DRAFT, DraftShape
from specalign.drafters.stored import StoredDrafter
from specalign.engines.connection import RequestRefused
from specalign.engines.meters import MetricsClient
from specalign.evaluation.comparison import Workload
from specalign.evaluation.figures import tallied_figures
from specalign.utils.errors import require

log = logging.getLogger(__name__)

_WARM_UP_TOKENS = 8
# The fields of a result that only our own decoder can fill.
_UNFILLED = (
    "acceptance_by_position",
    "conditional_acceptance_by_position",
    "chain_acceptance_by_position",
    "calibration_error_by_position",
    "by_category",
    "by_context_length",
    "by_trained_length",
    "estimated_tokens_per_second",
    "estimated_speedup",
)

Answers = dict[int, list[RequestStats]]
"""By prompt: the drafting server's answer, and then the plain one's."""


@dataclass(frozen=True)
class EngineBenchmark:
    export: StoredDrafter
    shape: DraftShape
    drafting: MetricsClient
    plain: MetricsClient | None

    def ask(self, workload: Workload) -> Answers:
        """The servers take turns, as our own decoders do."""
        meters, answers = [self.drafting, *filter(None, [self.plain])], {}
        options = workload.sampling, workload.stop_ids
        for meter in meters:
            with suppress(RequestRefused):
                meter.answer(workload.prompts[0], _WARM_UP_TOKENS, *options, workload.seed, self.shape)
        for index, prompt in enumerate(tqdm(workload.prompts, f"evaluate in {self.drafting.engine}", unit="answer")):
            order, request = 1 - 2 * (index % 2), (prompt, workload.max_new_tokens, *options, workload.seed + index)
            try:
                answers[index] = [meter.answer(*request, self.shape) for meter in meters[::order]][::order]
            except RequestRefused as error:
                log.warning("Prompt %d is left out of the engine's figures: %s", index + 1, error)
        require(answers, f"{self.drafting.url} refused every prompt.")
        self._require_drafting(answers)
        return answers

    def _require_drafting(self, answers: Answers) -> None:
        drafted, *plain = (sum(tally.offered for tally in column) for column in zip(*answers.values(), strict=True))
        require(drafted, f"{self.drafting.url} drafted nothing. Start it as the card in {self.export.folder} says.")
        require(not any(plain), "The server at eval.server.plain_url drafts too. Start that one without a drafter.")
        depth = drafted / sum(tallies[0].num_rounds for tallies in answers.values())
        # The last rounds of an answer may be short, so only a clear difference counts.
        if not 0.8 * self.shape.depth - 0.1 <= depth <= self.shape.depth + 0.1:
            log.warning(
                "The engine drafted %.1f tokens a round, and is compared with %s. If it was started otherwise than "
                "the card says, give eval.server.draft_shape.",
                depth,
                self.shape,
            )

    def results(self, answers: Answers, workload: Workload, own: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """`own` is our plain result and the others on the same workload."""
        drafting, *rest = (list(column) for column in zip(*answers.values(), strict=True))
        plain, export, is_greedy = rest[0] if rest else None, self.export, workload.sampling.is_greedy
        rows = [(("plain", "plain", None, NO_DRAFT), plain)] if plain else []
        ours, results = [own[0]["per_prompt"][index]["answer"] for index in answers], []
        for identity, tallies in [*rows, ((export.name, export.method, export.step, self.shape), drafting)]:
            result = workload.label(*identity, self.drafting.engine) | tallied_figures(tallies, plain, is_greedy)
            same = [answer == counts["answer"] for answer, counts in zip(ours, result["per_prompt"], strict=True)]
            result["matches_specalign"] = sum(same) / len(same) if is_greedy else None
            results.append(result | {"replayed": False} | dict.fromkeys(_UNFILLED))
        return results
