"""Renders the terminal's last lines: where the full report is, the verdict, and the next command to type."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from specalign.drafters.formats.manifest import MANIFEST, read_manifest
from specalign.engines.registry import OWN_DECODER
from specalign.evaluation.report import wording
from specalign.evaluation.report.schema import Recommendation, Report
from specalign.utils.command_line import command_line, quote_for_hydra

_MORE_PROMPTS_FACTOR = 4  # this many times the prompts halve the width of an interval
_PLACEHOLDER = "MORE_PROMPTS"  # stands for a file that only the user can supply


@dataclass(frozen=True)
class _NextStep:
    """A specalign command to suggest."""

    purpose: str  # the line above the command
    overrides: list[str]  # all but run_dir


def render_closing(
    report: Report, run_dir: Path, page_file: Path, exports_folder: Path, repeated: Sequence[str] = ()
) -> str:
    """Returns three blocks of text. The last ends with the serve command or, with nothing to deploy, with a remedy.

    A remedy's command ends with the settings in `repeated`.
    """
    choice = report.recommendation
    if choice and choice.deploy:
        export_note = _export_note(report, choice, run_dir, exports_folder)
        next_lines = [line for line in (choice.serve_note, export_note, choice.serve_command) if line]
    else:
        step = _next_step(report)
        next_lines = [step.purpose, command_line(run_dir, [*step.overrides, *repeated])]

    blocks = [
        f"The full report is {page_file}. report.json beside it has every figure.",
        f"{wording.headline(report)}. {wording.decision(report)}",
        "\n".join(next_lines),
    ]
    return "\n\n".join(blocks)


def _export_note(report: Report, choice: Recommendation, run_dir: Path, exports_folder: Path) -> str | None:
    """Says how to write the export that the serve command reads, unless it is there already or none is needed."""
    checkpoint = next((manifest for manifest in report.checkpoints if choice.is_same_drafter(manifest)), None)
    if checkpoint is None:
        return None  # prompt lookup, or the untrained draft model

    folder = exports_folder / choice.name
    command = command_line(run_dir, ["stage=export", f"name={quote_for_hydra(choice.name)}"])
    if not (folder / MANIFEST).exists():
        return f"{folder} does not exist yet. First run `{command}`."

    exported, _ = read_manifest(folder)
    if exported != checkpoint:
        return f"{folder} holds another checkpoint. First move it away, and run `{command}`."
    return None


def _next_step(report: Report) -> _NextStep:
    """Chooses the command that follows from the verdict or the advice, when there is nothing to deploy."""
    if not report.audit.passed:
        return _after_failed_audit(report)
    if not report.is_timed:
        return _after_untimed_run(report)

    # Measuring again is far cheaper than training again, so it is suggested first.
    advice_kinds = {advice.kind for advice in report.advice}
    if "more_prompts" in advice_kinds:
        return _on_more_prompts(report)
    if "costly_draft" in advice_kinds and report.settings["chain_length"] > 1:
        return _NextStep(
            "Next, try shorter drafts:", ["stage=evaluate", "eval.chain_length=1", "eval.shapes=[chain:2,auto]"]
        )

    has_trained_drafter = any(manifest.corpus for manifest in report.checkpoints)
    if not has_trained_drafter:
        return _NextStep("Next, train drafters on the target's answers to the prompts of data.path:", ["stage=all"])
    return _NextStep(
        f"Next, train on more prompts, with your file in place of {_PLACEHOLDER}. Unless it has the earlier prompts "
        "too, this replaces the run's corpus, drafters and exports:",
        ["stage=all", f"data.path={_PLACEHOLDER}", "overwrite=true"],
    )


def _after_failed_audit(report: Report) -> _NextStep:
    # Only the sampling test can fail by chance.
    if report.audit.greedy.passed:
        other_seed = (report.settings["seed"] + 1) % 2**32
        return _NextStep("Next, audit again with another seed:", ["stage=evaluate", f"seed={other_seed}"])
    return _NextStep(
        "Next, audit again with the stock kernels:" if report.backend == OWN_DECODER else "Next, audit without vLLM:",
        ["stage=evaluate", *wording.simpler_settings(report)],
    )


def _after_untimed_run(report: Report) -> _NextStep:
    if not report.settings["timed"]:
        return _NextStep("Next, time the drafters, on an idle machine:", ["stage=evaluate", "eval.timed=true"])
    return _NextStep(
        "Next, time the drafters, on a device that holds the whole target:", ["stage=evaluate", "target.shard=false"]
    )


def _on_more_prompts(report: Report) -> _NextStep:
    max_rows = report.settings["max_rows"]
    if max_rows and len(report.prompts) >= max_rows:
        return _NextStep(
            "Next, measure on more prompts, on an idle machine:",
            ["stage=evaluate", f"eval.max_rows={_MORE_PROMPTS_FACTOR * max_rows}"],
        )
    # Every available prompt was used, so a higher limit alone would change nothing.
    return _NextStep(
        f"Next, measure on more prompts, with your file in place of {_PLACEHOLDER}:",
        ["stage=evaluate", f"eval.path={_PLACEHOLDER}", "eval.max_rows=null"],
    )
