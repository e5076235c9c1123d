"""Measures requests in a running engine, with the engine's counts and times."""

from collections.abc import Collection

from specalign.decoding.request_stats import RequestStats
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.engines.base import EngineAnswer
from specalign.engines.completions import MALFORMED_REPLY_ERRORS, completion_request
from specalign.engines.connection import Connection
from specalign.engines.registry import ENGINES
from specalign.utils.errors import UserError, require


class MetricsClient:
    """Finds out which engine runs at a URL, and measures one request at a time in it.

    A request is never retried, since the engine would count and time the second try together with the first.
    """

    def __init__(self, url: str, model: str | None, timeout_seconds: float) -> None:
        self._connection = Connection(url, timeout_seconds)
        self.url = self._connection.url
        self.engine = self._detect_engine()  # a key of ENGINES
        self._model = model or self._connection.only_model("eval.server.model")

    def _detect_engine(self) -> str:
        owners = {str(model.get("owned_by")) for model in self._connection.models()}
        for name in ENGINES:
            if name in owners:
                return name
        raise UserError(
            f"{self.url} is not vLLM, SGLang or llama.cpp itself: it names {self._connection.quote(owners)}."
        )

    def answer(
        self,
        prompt: list[int],
        max_new_tokens: int,
        sampling: SamplingParams,
        stop_ids: Collection[int],
        seed: int,
        shape: DraftShape,
    ) -> RequestStats:
        """Has the engine answer a prompt, and returns the tokens with its counts and times.

        `shape` is the draft shape that the server was started with, which no engine's reply gives.
        """
        request = completion_request(self._model, prompt, max_new_tokens, sampling, stop_ids, seed)
        try:
            answer = ENGINES[self.engine].measure(self._connection, request, shape)
        except MALFORMED_REPLY_ERRORS as error:
            missing = self._connection.quote(error)
            raise UserError(f"The reply of {self.url} lacks {missing}. Upgrade the engine.") from error
        require(answer.token_ids, f"{self.url} gave no token ids. Upgrade the engine.")
        return to_stats(answer)


def to_stats(answer: EngineAnswer) -> RequestStats:
    return RequestStats(
        token_ids=answer.token_ids,
        num_rounds=answer.num_rounds,
        offered=answer.num_drafted,
        accepted=answer.num_accepted,
        prefill_seconds=answer.prefill_seconds,
        decode_seconds=answer.decode_seconds,
    )
