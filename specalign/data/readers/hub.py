"""Streams the rows of a Hub data set, and keeps a local copy for machines that have no network."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from specalign.data.readers.records import Record, columnar_records
from specalign.data.settings import DataSource
from specalign.utils.digests import digest
from specalign.utils.errors import UserError, first_line, require
from specalign.utils.files import staged_file


def hub_records(source: DataSource, max_rows: int | None) -> Iterator[Record]:
    """Yields the rows of the local copy if there is one, and otherwise streams them from the Hub."""
    path = _find_local_copy(source, max_rows)
    rows = _read_local_copy(path) if path else _stream_rows(source)
    yield from columnar_records(rows)


def save_local_copy(source: DataSource, max_rows: int | None) -> None:
    """Saves the first `max_rows` rows. Streaming leaves no cache, and the whole data set may be vast."""
    with staged_file(_local_copy_path(source, max_rows)) as staging, staging.open("w") as file:
        for row in itertools.islice(_stream_rows(source), max_rows):
            file.write(json.dumps(row, default=str) + "\n")


def _local_copy_path(source: DataSource, max_rows: int | None) -> Path:
    key = digest([source.path, source.subset, source.split])
    return Path(constants.HF_ASSETS_CACHE) / "specalign" / "prompts" / key / f"{max_rows or 'all'}.jsonl"


def _find_local_copy(source: DataSource, max_rows: int | None) -> Path | None:
    """Returns a copy with at least that many rows, since a budget reads fewer than were downloaded."""
    whole = _local_copy_path(source, max_rows=None)
    counts = sorted(int(path.stem) for path in whole.parent.glob("[0-9]*.jsonl"))
    long_enough = [_local_copy_path(source, count) for count in counts if max_rows and count >= max_rows]

    # Release 6742450 kept a copy under this name.
    released = whole.parents[1] / f"{digest([source.path, max_rows, source.subset, source.split])}.jsonl"
    return next((path for path in (*long_enough, whole, released) if path.exists()), None)


def _read_local_copy(path: Path) -> Iterator[Any]:
    with path.open(encoding="utf-8") as file:
        yield from map(json.loads, file)


def _stream_rows(source: DataSource) -> Iterator[dict[str, Any]]:
    import datasets

    require(
        not constants.HF_HUB_OFFLINE,
        f"{source.path} is not downloaded, and HF_HUB_OFFLINE is set. Run stage=download with the same data settings "
        "on a machine that has a network.",
    )
    try:
        # Streaming also bypasses the library's cache, which is not keyed on content.
        yield from datasets.load_dataset(path=source.path, name=source.subset, split=source.split, streaming=True)
    except Exception as error:  # the readers raise the errors of Arrow, pandas, JSON and HTTP libraries
        raise UserError(
            f"{source.path} is no file here, and the Hub did not supply it: {first_line(error.__cause__ or error)}\n"
            f"Check the spelling, {source.section}.subset, {source.section}.split and the network. For a gated data "
            "set, run `hf auth login`."
        ) from error
