"""Starts llama.cpp's server with a drafter, and measures a request from the `timings` of its reply."""

import math
from typing import Any

from specalign.decoding.shapes import DraftShape
from specalign.engines.aux_states import IN_LLAMA_CPP
from specalign.engines.base import Engine, EngineAnswer, Launch
from specalign.engines.connection import Connection

# OpenAI's `finish_reason`, by llama.cpp's `stop_type`.
_FINISH_REASONS = {"eos": "stop", "limit": "length"}


class LlamaCppEngine(Engine):
    """llama.cpp. It loads GGUF files, and gives token ids only on its native route, /completion."""

    name = "llamacpp"
    title = "llama.cpp"
    aux_states = IN_LLAMA_CPP

    advice = (
        "`target.gguf` stands for your GGUF file of the target. A quantised one may accept fewer drafts.",
        "`--spec-draft-p-min 0` drafts the full length in every round, as was measured here. Some builds default "
        "to 0.75, which ends a draft at the first token with a lower probability.",
        "An unsharded draft: with several GPUs, name one in `--spec-draft-device`.",
        "Prefill is chunked by `--ubatch-size`, and prefixes are cached unless `--no-cache-prompt` is given.",
    )
    acceptance_metric = "acceptance rate: `draft_n_accepted` / `draft_n`, in the `timings` of each reply"
    tested_with = "llama.cpp b10470 has run such commands, on a CPU."

    def serve_arguments(self, launch: Launch) -> list[str]:
        arguments = ["llama-server", "--model", "target.gguf"]
        arguments += ["--model-draft", launch.drafter]
        arguments += ["--spec-type", launch.support.algorithm]
        arguments += ["--spec-draft-n-max", str(launch.shape.depth)]
        arguments += ["--spec-draft-p-min", "0"]
        return arguments

    def measure(self, connection: Connection, request: dict[str, Any], shape: DraftShape) -> EngineAnswer:
        reply = connection.json("completion", request | {"cache_prompt": False})
        token_ids = reply["tokens"]
        timings = reply["timings"]
        num_drafted = timings.get("draft_n", 0)
        num_accepted = timings.get("draft_n_accepted", 0)

        # llama.cpp does not count rounds. After the prefill's token, each round emits one token that was not drafted.
        num_rounds = len(token_ids) - 1 - num_accepted
        if num_drafted and reply["stop_type"] != "limit":
            # A stop token inside the last draft leaves up to `depth` accepted tokens unsent, so that count may be too
            # low. Every round's draft was counted, which gives a second estimate.
            num_drafts = math.ceil(num_drafted / shape.depth)
            num_rounds = min(max(num_rounds, num_drafts), num_rounds + shape.depth)
        min_rounds = 1 if num_drafted > 0 else 0

        return EngineAnswer(
            token_ids=token_ids,
            num_rounds=max(num_rounds, min_rounds),
            num_drafted=num_drafted,
            num_accepted=num_accepted,
            prefill_seconds=timings["prompt_ms"] / 1000,
            decode_seconds=timings["predicted_ms"] / 1000,
        )


def is_llama_cpp_reply(reply: Any) -> bool:
    """Returns whether a reply from /v1/completions is llama.cpp's, which alone has `timings`."""
    return isinstance(reply, dict) and "timings" in reply


def to_openai_completion(reply: Any) -> Any:
    """Converts a reply from /completion to OpenAI's form. Anything else is returned as is, for the caller to refuse."""
    if not isinstance(reply, dict) or "tokens" not in reply:
        return reply

    choice = {"token_ids": reply["tokens"], "finish_reason": _FINISH_REASONS.get(str(reply.get("stop_type")))}
    usage = {"prompt_tokens": reply.get("tokens_evaluated"), "completion_tokens": reply.get("tokens_predicted")}
    return {"choices": [choice], "usage": usage}
