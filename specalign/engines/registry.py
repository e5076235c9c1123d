"""The serving engines, and how each is started with a drafter. Nothing here imports torch."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from specalign.decoding.shapes import MAX_BRANCHING, DraftShape

OWN_DECODER = "specalign"


@dataclass(frozen=True)
class Supported:
    """How one engine runs one drafter."""

    algorithm: str  # the engine's own word for it
    path: str | None = ""  # what the engine reads, inside the export; None if the user must make it, as the note says
    drafts_trees: bool = False
    max_depth: int = 1 << 30
    block: int | None = None  # asked for fewer tokens than this, it would show the drafter a block that it never saw
    flags: tuple[str, ...] = ()
    note: str = ""
    is_retired: bool = False  # the current release has dropped it; the note says which have it

    def fit(self, shape: DraftShape) -> DraftShape:
        return DraftShape.chain(self.block) if self.block else shape.at_most(self.max_depth)


@dataclass(frozen=True)
class Unsupported:
    """Why an engine cannot run a drafter as it was trained."""

    reason: str  # a clause in which "it" is the engine
    is_silent: bool = False  # the engine would load the drafter, and run it wrongly with no error

    @classmethod
    def would_ignore(cls, what: str) -> "Unsupported":
        return cls(f"it would ignore {what}", is_silent=True)


Support = Supported | Unsupported

SupportByEngine = dict[str, Support]
"""An engine that lacks the whole method is left out."""


def support_in(support: SupportByEngine, engine: str, method: str) -> Support:
    return support.get(engine, Unsupported(f"it has no {method} drafters"))


@dataclass(frozen=True)
class Launch:
    target: str
    revision: str | None
    drafter: str
    route: Supported
    shape: DraftShape

    @property
    def revision_flag(self) -> list[str]:
        return ["--revision", self.revision] if self.revision else []


@dataclass(frozen=True)
class Engine:
    title: str
    checked: str  # how far its command has been tried
    arguments: Callable[[Launch], list[str]]
    advice: tuple[str, ...]
    watch: str
    targets_without_aux_states: frozenset[str]  # those of KNOWN_TARGETS whose inner layers it cannot hand to a drafter

    def command(self, launch: Launch) -> str:
        return shlex.join([*self.arguments(launch), *launch.route.flags])


def _vllm(launch: Launch) -> list[str]:
    drafter = {"method": launch.route.algorithm, "model": launch.drafter, "num_speculative_tokens": launch.shape.depth}
    return ["vllm", "serve", launch.target, *launch.revision_flag, "--speculative-config", json.dumps(drafter)]


def _sglang(launch: Launch) -> list[str]:
    shape = launch.shape
    branching = min(MAX_BRANCHING, shape.num_nodes) if shape.is_tree else 1
    num_candidates = branching + (shape.depth - 1) * branching**2
    options = {
        "algorithm": launch.route.algorithm,
        "draft-model-path": launch.drafter,
        **({} if launch.route.block else {"num-steps": shape.depth, "eagle-topk": branching}),
        "num-draft-tokens": min(shape.num_nodes, num_candidates) + 1,
    }
    flags = [word for key, value in options.items() for word in (f"--speculative-{key}", str(value))]
    target = ["--model-path", launch.target, *launch.revision_flag]
    return ["python", "-m", "sglang.launch_server", *target, *flags, "--enable-metrics"]


def sglang_context_flags(drafter: dict[str, Any], target: dict[str, Any]) -> tuple[str, ...]:
    """SGLang refuses to start with a context beyond the drafter's. The arguments are the two configs."""

    def context(config: dict[str, Any]) -> int:
        rope = config.get("rope_parameters") or {}
        factor = 1 if "original_max_position_embeddings" in rope else rope.get("factor") or 1
        return int((config.get("max_position_embeddings") or 0) * factor)

    return ("--context-length", str(context(drafter))) if 0 < context(drafter) < context(target) else ()


def _llama_cpp(launch: Launch) -> list[str]:
    drafter = ["--model-draft", launch.drafter, "--spec-type", launch.route.algorithm]
    length = ["--spec-draft-n-max", str(launch.shape.depth), "--spec-draft-p-min", "0"]
    return ["llama-server", "--model", "target.gguf", *drafter, *length]


def _caching_advice(no_chunks: str, no_cache: str) -> str:
    return (
        "Chunked prefill and prefix caching are on by default, and specalign's decoder has neither. If acceptance "
        f"falls on long or repeated prompts, compare with `{no_chunks}` and `{no_cache}`."
    )


_TARGETS_WITH_AUX_STATES = frozenset({"llama", "mistral", "qwen3", "qwen3_moe", "gpt_oss"})

ENGINES = {
    "vllm": Engine(
        "vLLM",
        "vLLM 0.35 has parsed such commands and loaded such drafters, with no GPU. No vLLM server has run one.",
        _vllm,
        (
            "An unsharded draft: under `--tensor-parallel-size`, vLLM 0.35 splits the drafter like the target, so its "
            "attention heads must divide by that size. It accepts `draft_tensor_parallel_size`, and EAGLE ignores it.",
            _caching_advice("--no-enable-chunked-prefill", "--no-enable-prefix-caching"),
        ),
        "accepted length: 1 + `vllm:spec_decode_num_accepted_tokens_total` / `vllm:spec_decode_num_drafts_total`",
        frozenset({"mixtral", "gemma2", "gemma3_text", "gpt2"}),
    ),
    "sglang": Engine(
        "SGLang",
        "This command follows the source of SGLang 1.0.1. No SGLang server has run one like it.",
        _sglang,
        (
            "An unsharded draft: SGLang has no such setting. Under `--tp-size` the drafter is split like the target, "
            "so its attention heads must divide by that size.",
            _caching_advice("--chunked-prefill-size -1", "--disable-radix-cache"),
            "With a drafter, `--max-running-requests` defaults to 48.",
        ),
        "accepted length: `sglang:spec_accept_length`",
        frozenset({"mixtral", "gemma", "gemma2", "granite", "gpt2"}),
    ),
    "llamacpp": Engine(
        "llama.cpp",
        "llama.cpp b10470 has run such commands, on a CPU.",
        _llama_cpp,
        (
            "`target.gguf` stands for your GGUF file of the target. A quantised one may accept fewer drafts.",
            "`--spec-draft-p-min 0` drafts the full length in every round, as was measured here. Some builds default "
            "to 0.75, which ends a draft at its first doubt.",
            "An unsharded draft: with several GPUs, name one in `--spec-draft-device`.",
            "Prefill is chunked by `--ubatch-size`, and prefixes are cached unless `--no-cache-prompt` is given.",
        ),
        "acceptance rate: `draft_n_accepted` / `draft_n`, in the `timings` of each reply",
        frozenset({"qwen2", "qwen2_moe", "gemma", "gemma2", "gemma3_text", "granite", "phi3", "gpt2"}),
    ),
}

KNOWN_TARGETS = _TARGETS_WITH_AUX_STATES.union(*(engine.targets_without_aux_states for engine in ENGINES.values()))


def require_aux_hidden_states_support(routes: SupportByEngine, model_type: str) -> SupportByEngine:
    """`routes`, for a drafter that reads between the target's layers. Each engine has added that model by model."""
    limited = dict(routes)
    for key, route in routes.items():
        if model_type in ENGINES[key].targets_without_aux_states:
            limited[key] = Unsupported(f"it cannot read the inner layers of a {model_type} target")
        elif model_type not in KNOWN_TARGETS and isinstance(route, Supported):
            doubt = f"Whether it can read the inner layers of a {model_type} target has not been checked."
            limited[key] = replace(route, note=f"{route.note} {doubt}".strip())
    return limited
