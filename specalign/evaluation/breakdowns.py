"""One decoder's figures by category and by context length."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from specalign.decoding.sequence import RequestOutput

_SHORTEST_BAND = 64

Group = Callable[[int, int], Hashable]  # a prompt's index and a round's context length -> its group


def _totals(prompts: Sequence[list[int]], outputs: Sequence[RequestOutput], group: Group) -> dict[Any, dict[str, Any]]:
    totals: dict[Any, dict[str, Any]] = defaultdict(lambda: {"prompts": set(), "rounds": 0, "tokens": 0, "seconds": 0})
    for index, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
        context = len(prompt) + 1
        for round_, seconds in zip(output.rounds, output.round_seconds or itertools.repeat(0.0), strict=False):
            total = totals[group(index, context)]
            total["prompts"].add(index)
            for key, amount in {"rounds": 1, "tokens": round_.emitted, "seconds": seconds}.items():
                total[key] += amount
            context += round_.emitted
    return totals


def _grouped(
    prompts: Sequence[list[int]], outputs: Sequence[RequestOutput], plain: Sequence[RequestOutput] | None, group: Group
) -> dict[Any, dict[str, Any]]:
    rows, baseline = {}, _totals(prompts, plain, group) if plain else {}
    for key, own in sorted(_totals(prompts, outputs, group).items()):
        base, speedup = baseline.get(key), None
        if base and base["seconds"] and own["seconds"]:
            speedup = (own["tokens"] / own["seconds"]) / (base["tokens"] / base["seconds"])
        counts = {"num_prompts": len(own["prompts"]), "num_rounds": own["rounds"]}
        rows[key] = counts | {"accepted_length": own["tokens"] / own["rounds"], "speedup": speedup}
    return rows


def breakdowns(
    prompts: Sequence[list[int]],
    categories: Sequence[str],
    outputs: Sequence[RequestOutput],
    plain: Sequence[RequestOutput] | None,
    trained_length: int | None,
) -> dict[str, Any]:
    """`plain` is None where nothing was timed."""
    kinds = _grouped(prompts, outputs, plain, lambda index, _: categories[index] if categories else "general")
    bands = _grouped(prompts, outputs, plain, lambda _, context: max(_SHORTEST_BAND, 1 << (context - 1).bit_length()))
    by_training = None
    if trained_length:
        sides = _grouped(prompts, outputs, plain, lambda _, context: context > trained_length)
        by_training = {"length": trained_length, "within": sides.get(False), "beyond": sides.get(True)}
    return {
        "by_category": [{"category": kind} | row for kind, row in kinds.items()],
        "by_context_length": [{"up_to": band} | row for band, row in bands.items()],
        "by_trained_length": by_training,
    }
