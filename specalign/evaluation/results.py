"""Finding results in a report, and writing their figures."""

from collections.abc import Sequence
from typing import Any

from specalign.engines.registry import ENGINES, OWN_DECODER

Result = dict[str, Any]


def own_results(report: dict[str, Any]) -> list[Result]:
    return [result for result in report["results"] if result["backend"] == OWN_DECODER]


def is_of(result: Result, drafter: dict[str, Any]) -> bool:
    """`drafter` is a checkpoint's manifest, or another result."""
    return all(result[key] == drafter[key] for key in ("name", "method", "step"))


def alike(result: Result, results: Sequence[Result]) -> list[Result]:
    """Those of the same drafter and shape: ours, and then any engine's."""
    return [other for other in results if is_of(other, result) and other["draft_shape"] == result["draft_shape"]]


def label(result: Result) -> str:
    return result["name"] if result["step"] is None else f"{result['name']} step {result['step']}"


def decoder_name(result: Result) -> str:
    return "specalign's decoder" if result["backend"] == OWN_DECODER else ENGINES[result["backend"]].title


def number(value: float | None, spec: str = ".2f") -> str:
    return "-" if value is None else format(value, spec)


def estimate(result: Result, key: str, spec: str = ".2f") -> str:
    interval = result[f"{key}_interval"] if result["method"] != "plain" else None
    bounds = f" [{interval[0]:{spec}}, {interval[1]:{spec}}]" if interval else ""
    return number(result[key], spec) + bounds
