"""budget.json: what a budget has chosen so far, so that a resumed command keeps it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from specalign.utils.files import read_versioned, write_json
from specalign.utils.serialization import from_json

BUDGET_FILE = "budget.json"
FORMAT_VERSION = 1

Phase = Literal["generate", "train", "evaluate", "finished"]


@dataclass(kw_only=True)
class BudgetState:
    """Holds the contents of budget.json."""

    seconds: float
    inputs: str  # a digest of the stage, the target and the drafter's name
    prompt_bytes: int | None  # of the prompt files; a finished budget is spent again if they grow
    phase: Phase = "generate"  # every choice that this phase needs has been made, except in the first
    spent_seconds: float = 0.0  # until the latest choice
    choices: dict[str, Any] = field(default_factory=dict)  # by dotted key
    may_grow_corpus: bool = True  # false for one that was there before, and that other runs may use
    continued_methods: list[str] = field(default_factory=list)  # their recipes are those of earlier drafters
    seconds_per_given_row: float | None = None
    seconds_per_synthetic_row: float | None = None
    seconds_per_evaluated_row: float | None = None
    closing_seconds: float | None = None  # the rest of the evaluation, and the export

    @classmethod
    def read(cls, run_folder: Path) -> "BudgetState | None":
        path = run_folder / BUDGET_FILE
        return from_json(cls, read_versioned(path, FORMAT_VERSION), path) if path.exists() else None

    def write(self, run_folder: Path) -> None:
        write_json(run_folder / BUDGET_FILE, {"format_version": FORMAT_VERSION} | asdict(self))
