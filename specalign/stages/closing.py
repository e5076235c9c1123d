"""Writes the last lines of a command: what now exists, and the command to run next."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from specalign.data.corpus import Corpus
from specalign.evaluation.report.closing import render_closing
from specalign.evaluation.report.schema import read_report
from specalign.export.card import CARD
from specalign.utils.command_line import command_line, quote_for_hydra
from specalign.workspace.run import Run

# The next command repeats these if this one gave them, because a run folder does not remember them, or not always.
_REPEATED_KEYS = ("methods", "serve", "tracker", "target.trust_remote_code", "train.strategy")
_REPEATED_SECTION = "vllm."


@dataclass(frozen=True)
class FinishedCommand:
    """Describes a command whose work has succeeded."""

    run: Run
    drafter_names: Sequence[str]  # of those that it trained, imported or exported
    overrides: Sequence[str]  # its `key=value` arguments


def print_closing_lines(command: FinishedCommand) -> None:
    """Prints the closing lines to stdout. Call it on rank 0, after all other output."""
    lines = _closing_lines(command)
    if lines:
        # Where both streams go to one file, the log must come first.
        sys.stderr.flush()
        print("", *lines, sep="\n", flush=True)


def _closing_lines(command: FinishedCommand) -> list[str]:
    match command.run.config.stage:
        case "plan":
            return []  # the plan ends with its verdict
        case "evaluate" | "all":
            return _after_report(command)
        case "download":
            return _after_download(command)
        case "generate":
            return _after_generate(command)
        case "import":
            return _after_import(command)
        case "export":
            return _after_export(command)
        case _:
            return _after_training(command)


def _after_download(command: FinishedCommand) -> list[str]:
    # This stage writes no run folder, so nothing is remembered and the next command repeats every setting.
    settings = [override for override in command.overrides if _key(override) not in ("stage", "run_dir")]
    stage = "import" if command.run.config.imported.model else "all"
    overrides = [f"stage={stage}", *settings]
    return [
        "The models and prompts of this run are now local.",
        "Next, run it offline, with the same Hugging Face cache:",
        f"  HF_HUB_OFFLINE=1 {command_line(command.run.folder, overrides)}",
    ]


def _after_generate(command: FinishedCommand) -> list[str]:
    corpus = Corpus(command.run.corpus_folder)
    outcome = f"The corpus in {corpus.folder} holds {corpus.manifest.num_rows:,} answers."
    return [outcome, *_next_command(command, "train, evaluate and export the drafters", stage="all")]


def _after_training(command: FinishedCommand) -> list[str]:
    (name,) = command.drafter_names
    outcome = f"The drafter {name} is trained, and its checkpoints are in {command.run.checkpoints_folder / name}."
    return [outcome, *_next_command(command, "measure it", stage="evaluate", name=name)]


def _after_import(command: FinishedCommand) -> list[str]:
    (name,) = command.drafter_names
    checkpoint = command.run.checkpoints_folder / name / "step-0"
    outcome = f"The drafter {name} is imported as {checkpoint}, which train.warm_start can continue from."
    return [outcome, *_next_command(command, "measure it", stage="evaluate", name=name)]


def _after_report(command: FinishedCommand) -> list[str]:
    run = command.run
    report = read_report(run.report_file)
    assert report is not None  # the command has just written or reused it
    closing = render_closing(
        report,
        run_dir=run.folder,
        page_file=run.page_file,
        exports_folder=run.exports_folder,
        repeated=[override for override in command.overrides if _key(override).startswith(_REPEATED_SECTION)],
    )
    return closing.splitlines()


def _after_export(command: FinishedCommand) -> list[str]:
    folder = command.run.exports_folder
    lines = [
        f"Exported to {folder}: {', '.join(command.drafter_names)}.",
        "Next, read the commands that serve a drafter:",
    ]
    for name in command.drafter_names:
        lines.append(f"  cat {shlex.quote(str(folder / name / CARD))}")
    return lines


def _next_command(command: FinishedCommand, purpose: str, stage: str, name: str | None = None) -> list[str]:
    """Returns a line that says what the next command is for, and that command."""
    settings = [override for override in command.overrides if _is_repeated(_key(override))]
    if name:
        settings.insert(0, f"name={quote_for_hydra(name)}")

    overrides = [f"stage={stage}", *settings]

    num_ranks = command.run.process_group.size
    launcher = f" (for {num_ranks} ranks, start it with your launcher)" if num_ranks > 1 else ""
    return [f"Next, {purpose}{launcher}:", f"  {command_line(command.run.folder, overrides)}"]


def _is_repeated(key: str) -> bool:
    return key in _REPEATED_KEYS or key.startswith(_REPEATED_SECTION)


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")
