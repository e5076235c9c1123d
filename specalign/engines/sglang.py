"""Starts SGLang with a drafter, and measures a request from the `meta_info` of its reply."""

import math
from typing import Any

from specalign.decoding.shapes import MAX_BRANCHING, DraftShape
from specalign.engines.aux_states import IN_SGLANG
from specalign.engines.base import Engine, EngineAnswer, Launch, caching_advice, with_cache_salt
from specalign.engines.connection import Connection
from specalign.utils.errors import require

# The keys of a completion request that /generate takes under the same name.
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "stop_token_ids")


class SglangEngine(Engine):
    """SGLang. It is the only engine that drafts trees, and it is measured on its native route, /generate."""

    name = "sglang"
    title = "SGLang"
    aux_states = IN_SGLANG

    advice = (
        "An unsharded draft: SGLang has no such setting. Under `--tp-size` the drafter is split like the target, "
        "so its attention heads must divide by that size.",
        caching_advice(no_chunked_prefill="--chunked-prefill-size -1", no_prefix_cache="--disable-radix-cache"),
        "With a drafter, `--max-running-requests` defaults to 48.",
    )
    acceptance_metric = "accepted length: `sglang:spec_accept_length`"
    tested_with = "This command follows the source of SGLang 1.0.1. No SGLang server has run one like it."

    def serve_arguments(self, launch: Launch) -> list[str]:
        shape = launch.shape
        top_k = min(MAX_BRANCHING, shape.num_nodes) if shape.is_tree else 1
        # The first step proposes top_k tokens. Each later step proposes top_k children for each of top_k nodes.
        num_candidates = top_k + (shape.depth - 1) * top_k**2
        # SGLang's count includes the root.
        num_draft_tokens = min(shape.num_nodes, num_candidates) + 1

        arguments = ["python", "-m", "sglang.launch_server", "--model-path", launch.target, *launch.revision_flag]
        arguments += ["--speculative-algorithm", launch.support.algorithm]
        arguments += ["--speculative-draft-model-path", launch.drafter]
        # A block drafter makes its whole draft in one step.
        if not launch.support.block:
            arguments += ["--speculative-num-steps", str(shape.depth)]
            arguments += ["--speculative-eagle-topk", str(top_k)]
        arguments += ["--speculative-num-draft-tokens", str(num_draft_tokens)]
        return [*arguments, "--enable-metrics"]

    def measure(self, connection: Connection, request: dict[str, Any], shape: DraftShape) -> EngineAnswer:
        sampling_params = {key: request[key] for key in _SAMPLING_KEYS}
        sampling_params["max_new_tokens"] = request["max_tokens"]
        body = {"input_ids": request["prompt"], "sampling_params": sampling_params}
        reply = connection.json("generate", with_cache_salt(body))
        token_ids = reply["output_ids"]
        meta_info = reply["meta_info"]

        require("first_token_latency" in meta_info, f"{connection.url} gives no times. Start it with --enable-metrics.")
        prefill_seconds = meta_info["first_token_latency"]
        decode_seconds = meta_info["e2e_latency"] - prefill_seconds

        if meta_info.get("spec_verify_ct"):
            num_rounds = meta_info["spec_verify_ct"]
            # SGLang counts the nodes of a tree, and the report counts its depth.
            num_drafted = math.ceil(meta_info["spec_num_proposed_drafts"] * shape.depth / shape.num_nodes)
            num_accepted = meta_info["spec_num_correct_drafts"]
        else:
            num_rounds = len(token_ids) - 1
            num_drafted = 0
            num_accepted = 0

        return EngineAnswer(
            token_ids=token_ids,
            num_rounds=num_rounds,
            num_drafted=num_drafted,
            num_accepted=num_accepted,
            prefill_seconds=prefill_seconds,
            decode_seconds=decode_seconds,
        )


def sglang_context_flags(drafter: dict[str, Any], target: dict[str, Any]) -> tuple[str, ...]:
    """Returns the flags that limit the context to the drafter's, where the target's is longer.

    SGLang refuses to start without them. The arguments are the two models' configs.
    """
    drafter_length = _context_length(drafter)
    if 0 < drafter_length < _context_length(target):
        return ("--context-length", str(drafter_length))
    return ()


def _context_length(config: dict[str, Any]) -> int:
    """Returns the context length that SGLang derives from a model's config, or 0 if the config gives none."""
    max_positions = config.get("max_position_embeddings") or 0
    rope = config.get("rope_parameters") or {}
    if "original_max_position_embeddings" in rope:
        # The RoPE scaling is already included.
        return int(max_positions)

    scaling_factor = rope.get("factor") or 1
    return int(max_positions * scaling_factor)
