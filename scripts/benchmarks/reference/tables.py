"""Prints the results as Markdown tables, and draws the plot."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import commands
from measuring import CHAIN

from specalign.data.corpus import Corpus
from specalign.data.recipe import ROWS_PER_STEP
from specalign.data.splits import TRAIN
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.figures import speed_ratio
from specalign.evaluation.metrics import bootstrap
from specalign.evaluation.results import Result
from specalign.training.checkpoints import find_checkpoints


class _RowKey(NamedTuple):
    """Identifies a row of a table, and gives its first three cells."""

    name: str
    temperature: float
    draft_shape: str


def print_training(run_dir: Path, corpus: Corpus, names: Sequence[str]) -> None:
    """Prints what each drafter's training cost, and the accepted length that it reached."""
    checkpoints = find_checkpoints(run_dir / "checkpoints")
    rows = []
    for name in names:
        last = checkpoints[name][-1]
        num_tokens = _trained_tokens(last, corpus)
        accepted_length = _validation_length(last)
        rows.append(
            [
                name,
                last.step,
                f"{num_tokens:,.0f}",
                commands.format_cpu_seconds(run_dir, name),
                f"{accepted_length:.3f}",
            ]
        )
    _print_table(["Recipe", "Steps", "Answer tokens", "Seconds", f"Validation, {CHAIN}"], rows)


def print_acceptance(results: Sequence[Result]) -> None:
    """Prints the accepted length on each data set."""
    rows = []
    for key, group in _group_by_row(results).items():
        errors = [max(result.calibration_error_by_position or [0]) for result in group]
        rows.append(
            [
                *key,
                *(f"{result.accepted_length:.2f}" for result in group),
                f"{_mean(group, 'accepted_length'):.2f}",
                f"{_mean(group, 'accepted_length_without_loops'):.2f}",
                " / ".join(f"{result.looping_share:.0%}" for result in group),
                " / ".join(f"{error:.1%}" for error in errors) if any(errors) else "",
            ]
        )
    datasets = dict.fromkeys(result.dataset for result in results)
    header = ["Drafter", "Temperature", "Shape", *datasets, "Mean", "Without loops", "Looping", "Calibration error"]
    _print_table(header, rows)


def print_speed(results: Sequence[Result], baseline: str = "plain") -> None:
    """Prints the speedup over the drafter named `baseline`, on each data set and pooled over all."""
    groups = _group_by_row(results)
    baseline_by_temperature = {key.temperature: group for key, group in groups.items() if key.name == baseline}

    rows = []
    for key, group in groups.items():
        tokens, seconds = _tokens_and_seconds(group)
        baseline_tokens, baseline_seconds = _tokens_and_seconds(baseline_by_temperature[key.temperature])
        pooled = bootstrap(speed_ratio, tokens, seconds, baseline_tokens, baseline_seconds)
        assert pooled.interval is not None  # there are several prompts
        low, high = pooled.interval
        rows.append(
            [
                *key,
                f"{_mean(group, 'accepted_length'):.2f}",
                f"{_mean(group, 'tokens_per_second'):.1f}",
                *(f"{result.speedup:.2f}" for result in group),
                f"{_mean(group, 'speedup'):.2f}",
                f"{pooled.value:.3f} [{low:.3f}, {high:.3f}]",
                "" if key.temperature else f"{_mean(group, 'matches_plain'):.0%}",
            ]
        )
    datasets = dict.fromkeys(result.dataset for result in results)
    header = ["Drafter", "Temperature", "Shape", "Accepted length", "Tokens/s", *datasets, "Mean", "Pooled", "Equal"]
    _print_table(header, rows)


def print_gain(before: Result, after: Result) -> None:
    """Prints the relative change in accepted length between two drafters on the same answers."""
    rounds_before = [counts.rounds for counts in before.per_prompt]
    rounds_after = [counts.rounds for counts in after.per_prompt]
    # The answers are the same, so the accepted length is inversely proportional to the number of rounds.
    change = bootstrap(lambda old, new: old / new - 1, rounds_before, rounds_after)
    assert change.interval is not None  # there are several prompts
    low, high = change.interval
    print(f"{after.name} against {before.name}: {change.value:+.1%} [{low:+.1%}, {high:+.1%}]\n")


def plot_training(run_dir: Path, corpus: Corpus, path: Path) -> None:
    """Draws each drafter's accepted length against the tokens that it has trained on."""
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "specalign"}
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for name, checkpoints in find_checkpoints(run_dir / "checkpoints").items():
        tokens = [_trained_tokens(stored, corpus) for stored in checkpoints]
        lengths = [_validation_length(stored) for stored in checkpoints]
        axes.plot(tokens, lengths, marker="o", label=name)

    corpus_tokens = corpus.examples(TRAIN).num_labels().sum()
    axes.axvline(corpus_tokens, color="grey", linestyle=":", label="one pass over the corpus")
    axes.set(xscale="log", xlabel="Answer tokens trained on", ylabel=f"Accepted length on validation rows, {CHAIN}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def _print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    alignment = ["---"] + ["--:"] * (len(header) - 1)
    for cells in (header, alignment, *rows):
        print(f"| {' | '.join(map(str, cells))} |")
    print()


def _group_by_row(results: Sequence[Result]) -> dict[_RowKey, list[Result]]:
    """Collects the results of all data sets for each drafter, temperature and shape."""
    groups: dict[_RowKey, list[Result]] = {}
    for result in results:
        key = _RowKey(result.name, result.temperature, result.draft_shape)
        groups.setdefault(key, []).append(result)
    return groups


def _mean(group: Sequence[Result], figure: str) -> float:
    """Averages one field over the data sets, counting a missing value as 0."""
    return mean(getattr(result, figure) or 0 for result in group)


def _validation_length(stored: StoredDrafter) -> float:
    """Returns a checkpoint's accepted length on the validation split."""
    assert stored.manifest.validation is not None
    return stored.manifest.validation.accepted_length


def _trained_tokens(stored: StoredDrafter, corpus: Corpus) -> float:
    """Returns the answer tokens that a checkpoint has trained on, repeats included."""
    num_examples = stored.step * stored.manifest.recipe[ROWS_PER_STEP]
    return num_examples * corpus.examples(TRAIN).num_labels().mean()


def _tokens_and_seconds(group: Sequence[Result]) -> tuple[list[int], list[float]]:
    """Returns each answer's tokens and time, without the prefill."""
    answers = [counts for result in group for counts in result.per_prompt]
    tokens = [counts.tokens - 1 for counts in answers]
    seconds = [counts.decode_seconds or 0.0 for counts in answers]
    return tokens, seconds
