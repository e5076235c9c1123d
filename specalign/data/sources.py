"""Raw rows from a file, a folder or a Hub data set."""

import itertools
import json
import re
from collections.abc import Iterator
from glob import escape
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from specalign.errors import UserError, require, summary
from specalign.files import digest, staged_file

_BUILDERS = {".jsonl": "json", ".json": "json", ".parquet": "parquet"}


def read_rows(path: str, max_rows: int | None, subset: str | None, split: str) -> Iterator[dict[str, Any]]:
    if not Path(path).expanduser().exists() and (copy := _copy_of(path, max_rows, subset, split)).exists():
        with copy.open(encoding="utf-8") as file:
            yield from map(json.loads, file)
    else:
        yield from itertools.islice(_rows(path, subset, split), max_rows)


def download_rows(path: str, max_rows: int | None, subset: str | None, split: str) -> None:
    """Keeps a Hub data set's rows for `read_rows`. Streaming leaves no cache, and a whole download may be vast."""
    if not Path(path).expanduser().exists():
        with staged_file(_copy_of(path, max_rows, subset, split)) as staging, staging.open("w") as file:
            for row in itertools.islice(_rows(path, subset, split), max_rows):
                file.write(json.dumps(row, default=str) + "\n")


def _copy_of(*request: Any) -> Path:
    return Path(constants.HF_ASSETS_CACHE) / "specalign" / "prompts" / f"{digest(request)}.jsonl"


def _rows(path: str, subset: str | None, split: str) -> Iterator[dict[str, Any]]:
    import datasets

    local = Path(path).expanduser()
    arguments: dict[str, Any] = {"path": path, "name": subset, "split": split}
    if local.exists():
        files = [file for file in (sorted(local.iterdir()) if local.is_dir() else [local]) if file.suffix in _BUILDERS]
        builders = {_BUILDERS[file.suffix] for file in files}
        require(len(builders) == 1, f"{path} must be .jsonl, .json or .parquet: one file, or a folder of one kind.")
        require(any(file.stat().st_size for file in files), f"{path} is empty.")
        arguments = {"path": builders.pop(), "data_files": [escape(str(file)) for file in files], "split": "train"}
    else:
        could_be_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", path) and local.suffix not in _BUILDERS
        require(could_be_hub_id, f"{path} does not exist. Give a file, a folder, or a Hub data set as ORG/NAME.")
        require(
            not constants.HF_HUB_OFFLINE,
            f"{path} is not downloaded, and HF_HUB_OFFLINE is set. Run stage=download with the same data settings on a "
            "machine that has a network.",
        )
    try:
        # Streaming also bypasses the library's cache, which is not keyed on a file's content.
        yield from datasets.load_dataset(**arguments, streaming=True)
    except Exception as error:  # the readers raise the errors of Arrow, pandas, JSON and HTTP libraries
        raise UserError(
            f"Cannot read prompts from {path}: {summary(error.__cause__ or error)}\n"
            "A file must be valid UTF-8 JSON Lines, JSON or Parquet; a Hub data set needs the right subset and split."
        ) from error
