"""Prints the results as Markdown, and draws the plot."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import jobs
from measuring import CHAIN, Results

from specalign.data.corpus import Corpus
from specalign.data.recipe import ROWS_PER_STEP
from specalign.data.splits import TRAIN
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.metrics import bootstrap
from specalign.training.checkpoints import find_checkpoints


def show(header: Sequence[str], lines: Sequence[Sequence[object]]) -> None:
    for cells in (header, ["---", *["--:"] * (len(header) - 1)], *lines):
        print(f"| {' | '.join(map(str, cells))} |")
    print()


def _groups(results: Results) -> dict[tuple[str, float, str], Results]:
    """The sets' results for each drafter, temperature and shape."""
    groups: dict[tuple[str, float, str], Results] = {}
    for result in results:
        groups.setdefault((result["name"], result["temperature"], result["draft_shape"]), []).append(result)
    return groups


def _mean(group: Results, key: str) -> float:
    return mean(result[key] or 0 for result in group)


def trained_tokens(stored: StoredDrafter, corpus: Corpus) -> float:
    """Answer tokens that it has trained on, repeats included."""
    rows = corpus.examples(TRAIN)
    return stored.step * stored.manifest.recipe[ROWS_PER_STEP] * rows.num_labels().mean()


def training(run: Path, corpus: Corpus, names: Sequence[str]) -> None:
    last = {name: checkpoints[-1] for name, checkpoints in find_checkpoints(run / "checkpoints").items()}
    lines = [
        [
            *(name, last[name].step, f"{trained_tokens(last[name], corpus):,.0f}", jobs.seconds(run, name)),
            f"{last[name].manifest.validation.accepted_length:.3f}",
        ]
        for name in names
    ]
    show(["Recipe", "Steps", "Answer tokens", "Seconds", f"Validation, {CHAIN}"], lines)


def acceptance(results: Results) -> None:
    lines = []
    for label, group in _groups(results).items():
        errors = [max(result["calibration_error_by_position"] or [0]) for result in group]
        lines.append(
            [
                *label,
                *(f"{result['accepted_length']:.2f}" for result in group),
                *(f"{_mean(group, key):.2f}" for key in ("accepted_length", "accepted_length_without_loops")),
                " / ".join(f"{result['looping_share']:.0%}" for result in group),
                " / ".join(f"{error:.1%}" for error in errors) * any(errors),
            ]
        )
    sets = dict.fromkeys(result["dataset"] for result in results)
    show(["Drafter", "Temperature", "Shape", *sets, "Mean", "Without loops", "Looping", "Calibration error"], lines)


def speed(results: Results, baseline: str = "plain") -> None:
    groups, lines = _groups(results), []
    plain = {temperature: group for (name, temperature, _), group in groups.items() if name == baseline}
    for label, group in groups.items():
        columns = *_tokens_and_seconds(group), *_tokens_and_seconds(plain[label[1]])
        pooled, (low, high) = bootstrap(lambda a, b, c, d: (a / b) / (c / d), *columns)
        lines.append(
            [
                *label,
                *(f"{_mean(group, 'accepted_length'):.2f}", f"{_mean(group, 'tokens_per_second'):.1f}"),
                *(f"{result['speedup']:.2f}" for result in group),
                *(f"{_mean(group, 'speedup'):.2f}", f"{pooled:.3f} [{low:.3f}, {high:.3f}]"),
                "" if label[1] else f"{_mean(group, 'matches_plain'):.0%}",
            ]
        )
    sets = dict.fromkeys(result["dataset"] for result in results)
    show(["Drafter", "Temperature", "Shape", "Accepted length", "Tokens/s", *sets, "Mean", "Pooled", "Equal"], lines)


def _tokens_and_seconds(group: Results) -> tuple[list[Any], list[Any]]:
    answers = [answer for result in group for answer in result["per_prompt"]]
    return [answer["tokens"] - 1 for answer in answers], [answer["decode_seconds"] for answer in answers]


def plot(run: Path, corpus: Corpus, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "specalign"}
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for name, checkpoints in find_checkpoints(run / "checkpoints").items():
        lengths = [stored.manifest.validation.accepted_length for stored in checkpoints]
        axes.plot([trained_tokens(stored, corpus) for stored in checkpoints], lengths, marker="o", label=name)
    axes.axvline(
        corpus.examples(TRAIN).num_labels().sum(), color="grey", linestyle=":", label="one pass over the corpus"
    )
    axes.set(xscale="log", xlabel="Answer tokens trained on", ylabel=f"Accepted length on validation rows, {CHAIN}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def gain(before: dict[str, Any], after: dict[str, Any]) -> None:
    rounds = ([answer["rounds"] for answer in result["per_prompt"]] for result in (before, after))
    ratio, (low, high) = bootstrap(lambda a, b: a / b - 1, *rounds)
    print(f"{after['name']} against {before['name']}: {ratio:+.1%} [{low:+.1%}, {high:+.1%}]\n")
