"""One answer from a running engine, with what the engine itself counted and timed."""

import math
import re
import time
import uuid
from collections import Counter
from collections.abc import Collection
from typing import Any

from specalign.decoding.request_stats import RequestStats
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.engines.completions import completion_request
from specalign.engines.connection import Connection
from specalign.utils.errors import UserError, require

_METRICS_DELAY_SECONDS = 10


def _uncached() -> dict[str, str]:
    """A prefill that an earlier evaluation left in the engine's cache would flatter the times."""
    return {"cache_salt": uuid.uuid4().hex}


class MetricsClient:
    """Requests are never repeated, since a second try would be counted and timed with the first."""

    def __init__(self, url: str, model: str | None, timeout_seconds: float) -> None:
        self._connection = Connection(url, timeout_seconds)
        self.url, self._quote = self._connection.url, self._connection.quote
        owners = {str(entry.get("owned_by")) for entry in self._connection.models()}
        self._askers = {"vllm": self._vllm, "sglang": self._sglang, "llamacpp": self._llama_cpp}
        self.engine = next((engine for engine in self._askers if engine in owners), "")
        require(self.engine, f"{self.url} is not vLLM, SGLang or llama.cpp itself: it names {self._quote(owners)}.")
        self._model = model or self._connection.only_model("eval.server.model")

    def answer(
        self,
        prompt: list[int],
        max_new_tokens: int,
        sampling: SamplingParams,
        stop_ids: Collection[int],
        seed: int,
        shape: DraftShape,
    ) -> RequestStats:
        """`shape` is what a drafting server was started with. No engine's reply says."""
        request = completion_request(self._model, prompt, max_new_tokens, sampling, stop_ids, seed)
        try:
            tally = self._askers[self.engine](request, shape)
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise UserError(f"The reply of {self.url} lacks {self._quote(error)}. Upgrade the engine.") from error
        require(tally.token_ids, f"{self.url} gave no token ids. Upgrade the engine.")
        return tally

    def _llama_cpp(self, request: dict[str, Any], shape: DraftShape) -> RequestStats:
        reply = self._connection.json("completion", request | {"cache_prompt": False})
        ids, timings = reply["tokens"], reply["timings"]
        offered, accepted = timings.get("draft_n", 0), timings.get("draft_n_accepted", 0)
        num_rounds = len(ids) - 1 - accepted
        if offered and reply["stop_type"] != "limit":
            # A stop inside the last draft leaves accepted tokens unsent, but every round's draft was counted.
            num_rounds = min(max(num_rounds, math.ceil(offered / shape.depth)), num_rounds + shape.depth)
        seconds = timings["prompt_ms"] / 1000, timings["predicted_ms"] / 1000
        return RequestStats(ids, max(num_rounds, int(offered > 0)), offered, accepted, *seconds)

    def _sglang(self, request: dict[str, Any], shape: DraftShape) -> RequestStats:
        shared = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "stop_token_ids")
        options = {key: request[key] for key in shared} | {"max_new_tokens": request["max_tokens"]}
        reply = self._connection.json(
            "generate", {"input_ids": request["prompt"], "sampling_params": options} | _uncached()
        )
        ids, counts = reply["output_ids"], reply["meta_info"]
        require("first_token_latency" in counts, f"{self.url} gives no times. Start it with --enable-metrics.")
        seconds = counts["first_token_latency"], counts["e2e_latency"] - counts["first_token_latency"]
        if not counts.get("spec_verify_ct"):
            return RequestStats(ids, len(ids) - 1, 0, 0, *seconds)
        # It counts a tree's nodes, where the report counts depth.
        offered = math.ceil(counts["spec_num_proposed_drafts"] * shape.depth / shape.num_nodes)
        return RequestStats(ids, counts["spec_verify_ct"], offered, counts["spec_num_correct_drafts"], *seconds)

    def _vllm(self, request: dict[str, Any], shape: DraftShape) -> RequestStats:
        before = self._vllm_metrics()
        ids = self._connection.json("v1/completions", request | _uncached())["choices"][0]["token_ids"]
        deadline, finished = time.monotonic() + _METRICS_DELAY_SECONDS, "request_decode_time_seconds_count"
        while not (change := self._vllm_metrics() - before)[finished]:
            require(
                time.monotonic() < deadline, f"{self.url} counts no requests. Start it without --disable-log-stats."
            )
            time.sleep(0.05)
        require(
            change[finished] == 1 and change["generation_tokens_total"] <= len(ids) + shape.depth + 1,
            f"{self.url} is answering others too, and its counters are shared. Measure on an idle server.",
        )
        drafts, offered, accepted = (
            round(change[f"spec_decode_num_{name}_total"]) for name in ("drafts", "draft_tokens", "accepted_tokens")
        )
        seconds = (change[f"request_{phase}_time_seconds_sum"] for phase in ("prefill", "decode"))
        return RequestStats(ids, drafts or len(ids) - 1, offered, accepted, *seconds)

    def _vllm_metrics(self) -> Counter[str]:
        """Each summed over its labels."""
        totals: Counter[str] = Counter()
        for name, value in re.findall(r"(?m)^vllm:(\w+)(?:\{.*\})? ([\d.e+-]+)$", self._connection.text("metrics")):
            totals[name] += float(value)  # type: ignore[assignment]
        return totals
