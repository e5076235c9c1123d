"""What the figures suggest trying next."""

from collections.abc import Iterator, Sequence
from typing import Any

from specalign.drafters.formats.manifest import CheckpointManifest
from specalign.evaluation.results import Result, is_of, label, own_results

BEYOND_TRAINING = "beyond_trained_length"  # logged as a warning, and so not printed with the rest
_RISING, _FALLING = 1.02, 0.9
_LITTLE_DATA, _LOW_ACCEPTANCE, _COSTLY_ROUND, _ENOUGH_ROUNDS = 1_000_000, 1.5, 1.5, 20


def advise(report: dict[str, Any]) -> list[dict[str, str]]:
    """Each piece has a `kind` for programs and a `text` for people."""
    results, found = own_results(report), []
    num_tokens = report["data"] and report["data"]["splits"]["train"]["answer_tokens"]
    for name in dict.fromkeys(manifest["name"] for manifest in report["checkpoints"]):
        manifests = [manifest for manifest in report["checkpoints"] if manifest["name"] == name]
        best = max(manifests, key=lambda manifest: CheckpointManifest.from_json(manifest, "The report").selection_key)
        measured = [result for result in results if is_of(result, best)]
        found += [*_on_training(manifests, best), *_on_cost(measured), *_on_length(measured[0])]
    trained = [result for result in results if result["step"]]
    if trained and num_tokens and num_tokens < _LITTLE_DATA:
        text = (
            f"The drafters learnt from {num_tokens:,} answer tokens, and published ones learn from hundreds of "
            "millions. More prompts (data.path) and longer answers (generate.max_new_tokens) should raise acceptance."
        )
        found.append(("more_data", text))
    choice = report["recommendation"]
    if choice and choice["verdict"] == "unclear" and choice["speedup"] > 1:
        text = f"{label(choice)} may be faster, but the interval includes 1. Raise eval.max_rows, on an idle machine."
        found.append(("more_prompts", text))
    return [{"kind": kind, "text": text} for kind, text in dict.fromkeys(found)]


def _on_training(manifests: Sequence[dict[str, Any]], best: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if len(manifests) < 2:
        return
    name, before, last = best["name"], *(manifest["validation"]["accepted_length"] for manifest in manifests[-2:])
    peak = best["validation"]["accepted_length"]
    if last > _RISING * before and best is manifests[-1]:
        yield (
            "more_data",
            f"{name} was still improving at its last checkpoint, from {before:.2f} to {last:.2f} on the validation "
            "rows. More data or more steps should help.",
        )
    elif peak > _RISING * last:
        yield (
            "more_data",
            f"{name} peaked at step {best['step']} ({peak:.2f} on the validation rows) and fell to {last:.2f}. It "
            "needs more data, not more epochs.",
        )


def _on_cost(measured: Sequence[Result]) -> Iterator[tuple[str, str]]:
    timed = [result for result in measured if result["speedup"]]
    if not timed or any(result["verdict"] == "faster" for result in timed):
        return
    result = max(timed, key=lambda result: result["speedup"])
    length, what = result["accepted_length"], f"{label(result)} as {result['draft_shape']}"
    if (cost := length / result["speedup"]) >= _COSTLY_ROUND:
        yield (
            "costly_draft",
            f"The draft costs too much: a round of {what} takes as long as {cost:.1f} plain tokens, and gives "
            f"{length:.1f}. Try auto or a shorter chain in eval.shapes, or a smaller drafter.",
        )
    elif length < _LOW_ACCEPTANCE:
        yield (
            "low_acceptance",
            f"Too few drafts are accepted: a round of {what} gives {length:.2f} tokens, for the time of {cost:.2f}. "
            "Train it on more prompts that resemble these.",
        )


def _on_length(result: Result) -> Iterator[tuple[str, str]]:
    split = result["by_trained_length"]
    if not split or not split["beyond"]:
        return
    within, beyond, edge = split["within"], split["beyond"], f"the longest training row ({split['length']} tokens)"
    text = f"Some answers ran beyond {edge}. Acceptance may fall there, and at longer contexts."
    is_measured = within and min(within["num_rounds"], beyond["num_rounds"]) >= _ENOUGH_ROUNDS
    if is_measured and beyond["accepted_length"] < _FALLING * within["accepted_length"]:
        fall = f"falls from {within['accepted_length']:.2f} to {beyond['accepted_length']:.2f}"
        text = f"The accepted length of {label(result)} {fall} beyond {edge}."
    yield BEYOND_TRAINING, f"{text} For longer rows, raise generate.max_new_tokens and train.max_length."
