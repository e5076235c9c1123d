"""The serving engines, and how each is started with a drafter. Nothing here imports torch."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace

from specalign.decoding.shapes import MAX_BRANCHING, DraftShape

OWN = "specalign"


@dataclass(frozen=True)
class Route:
    """How one engine runs one drafter."""

    algorithm: str  # the engine's own word for it
    path: str | None = ""  # what the engine reads, inside the export; None if the user must make it, as the note says
    drafts_trees: bool = False
    max_depth: int = 1 << 30
    flags: tuple[str, ...] = ()
    note: str = ""
    is_retired: bool = False  # the current release has dropped it; the note says which have it


Routes = dict[str, Route | str]
"""By engine: the route, or why it cannot run this drafter. An engine that lacks the whole method is left out."""


def route_of(routes: Routes, engine: str, method: str) -> Route | str:
    return routes.get(engine, f"it has no {method} drafters")


@dataclass(frozen=True)
class Launch:
    target: str
    revision: str | None
    drafter: str
    route: Route
    shape: DraftShape

    @property
    def revision_flag(self) -> list[str]:
        return ["--revision", self.revision] if self.revision else []


@dataclass(frozen=True)
class Engine:
    title: str
    release: str  # the one that these facts were checked against
    arguments: Callable[[Launch], list[str]]
    advice: tuple[str, ...]
    watch: str
    untapped: frozenset[str]  # those of KNOWN_TARGETS whose inner layers it cannot hand to a drafter

    def command(self, launch: Launch) -> str:
        return shlex.join([*self.arguments(launch), *launch.route.flags])


def _vllm(launch: Launch) -> list[str]:
    drafter = {"method": launch.route.algorithm, "model": launch.drafter, "num_speculative_tokens": launch.shape.depth}
    return ["vllm", "serve", launch.target, *launch.revision_flag, "--speculative-config", json.dumps(drafter)]


def _sglang(launch: Launch) -> list[str]:
    shape = launch.shape
    options = {
        "algorithm": launch.route.algorithm,
        "draft-model-path": launch.drafter,
        "num-steps": shape.depth,
        "eagle-topk": min(MAX_BRANCHING, shape.num_nodes) if shape.is_tree else 1,
        "num-draft-tokens": shape.num_nodes + 1,
    }
    flags = [word for key, value in options.items() for word in (f"--speculative-{key}", str(value))]
    target = ["--model-path", launch.target, *launch.revision_flag]
    return ["python", "-m", "sglang.launch_server", *target, *flags, "--enable-metrics"]


def _llama_cpp(launch: Launch) -> list[str]:
    drafter = ["--model-draft", launch.drafter, "--spec-type", launch.route.algorithm]
    length = ["--spec-draft-n-max", str(launch.shape.depth), "--spec-draft-p-min", "0"]
    return ["llama-server", "--model", "target.gguf", *drafter, *length]


_TAPPED_EVERYWHERE = frozenset({"llama", "mistral", "qwen3", "qwen3_moe", "gpt_oss"})

ENGINES = {
    "vllm": Engine(
        "vLLM",
        "0.35",
        _vllm,
        (
            "An unsharded draft: under `--tensor-parallel-size` the drafter is split like the target, and so small a "
            'model may lose more to the exchanges than it gains. Try `"draft_tensor_parallel_size": 1` in the '
            "speculative config.",
            "Chunked prefill and prefix caching are on by default, and the figures here were measured with neither. "
            "If acceptance falls on long or repeated prompts, compare with `--no-enable-chunked-prefill` and "
            "`--no-enable-prefix-caching`.",
        ),
        "accepted length: 1 + `vllm:spec_decode_num_accepted_tokens_total` / `vllm:spec_decode_num_drafts_total`",
        frozenset({"mixtral", "gemma2", "gemma3_text", "gpt2"}),
    ),
    "sglang": Engine(
        "SGLang",
        "1.0.1",
        _sglang,
        (
            "An unsharded draft: SGLang has no such setting. Under `--tp-size` the drafter is split like the target, "
            "so its attention heads must divide by that size.",
            "Chunked prefill and prefix caching are on by default, and the figures here were measured with neither. "
            "If acceptance falls on long or repeated prompts, compare with `--chunked-prefill-size -1` and "
            "`--disable-radix-cache`.",
            "With a drafter, `--max-running-requests` defaults to 48.",
        ),
        "accepted length: `sglang:spec_accept_length`",
        frozenset({"mixtral", "gemma", "gemma2", "granite", "gpt2"}),
    ),
    "llamacpp": Engine(
        "llama.cpp",
        "b10470",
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

KNOWN_TARGETS = _TAPPED_EVERYWHERE.union(*(engine.untapped for engine in ENGINES.values()))


def needing_inner_layers(routes: Routes, model_type: str) -> Routes:
    """`routes`, for a drafter that reads between the target's layers. Each engine has added that model by model."""
    limited = dict(routes)
    for key, route in routes.items():
        if model_type in ENGINES[key].untapped:
            limited[key] = f"it cannot read the inner layers of a {model_type} target"
        elif model_type not in KNOWN_TARGETS and isinstance(route, Route):
            doubt = f"Whether it can read the inner layers of a {model_type} target has not been checked."
            limited[key] = replace(route, note=f"{route.note} {doubt}".strip())
    return limited
