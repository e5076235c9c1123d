"""Raw rows from files, folders, globs and Hub data sets, mixed by weight."""

import glob
import itertools
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from specalign.data.readers.local_files import EXTENSIONS, extension, file_records
from specalign.data.readers.records import Record
from specalign.data.settings import DatasetSpec, DataSource
from specalign.utils.errors import UserError, first_line, require
from specalign.utils.files import digest, is_glob, staged_file

log = logging.getLogger(__name__)

_NOT_DATA = re.compile(r"[._~].*|(readme|licen[cs]e|notice|dataset_infos?|state)(\..*)?", re.IGNORECASE)


def read_records(reading: DatasetSpec) -> Iterator[tuple[int, Record]]:
    """With the index of their source. A mix follows the weights, and ends with the first source that runs out."""
    sources = reading.sources
    streams, taken = [_source_records(source, reading.max_rows) for source in sources], [0] * len(sources)
    while sum(taken) != reading.max_rows:
        turn = min(range(len(sources)), key=lambda index: (taken[index] + 0.5) / sources[index].weight)
        source, record = sources[turn], next(streams[turn], None)
        if record is None:
            if len(sources) > 1:
                counts = ", ".join(f"{count} of {each.path}" for each, count in zip(sources, taken, strict=True))
                log.warning("The mix ends where %s runs out, with these rows: %s.", source.path, counts)
            return
        taken[turn] += 1
        yield turn, record._replace(place=f"{reading.labels[turn]} {record.place}") if sources[1:] else record


def download_rows(reading: DatasetSpec) -> None:
    """Keeps a Hub data set's rows for `read_records`. Streaming leaves no cache, and a whole download may be vast."""
    for source in reading.sources:
        if local_files(source.path) is None:
            with staged_file(_copy_of(source, reading.max_rows)) as staging, staging.open("w") as file:
                for row in itertools.islice(_hub_rows(source), reading.max_rows):
                    file.write(json.dumps(row, default=str) + "\n")


def local_files(location: str) -> list[Path] | None:
    """None for what may be a Hub data set."""
    path = Path(location).expanduser()
    if path.is_dir():
        inside = (file for file in path.rglob("*") if file.is_file() and extension(file) in EXTENSIONS)
        files = sorted(file for file in inside if not any(map(_NOT_DATA.fullmatch, file.relative_to(path).parts)))
        require(files, f"The folder {location} has no file of these kinds: {', '.join(EXTENSIONS)}.")
        return files
    if path.exists():
        require(path.is_file(), f"{location} is a pipe or a device, and prompts are read more than once. Give a file.")
        return [path]
    if is_glob(location):
        files = _matches(path)
        require(files, f"No file matches {location}.")
        return files
    could_be_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", location) and extension(path) not in EXTENSIONS
    require(
        could_be_hub_id, f"{location} does not exist. Give a file, a folder, a glob, or a Hub data set as ORG/NAME."
    )
    return None


def is_gone(location: str) -> bool:
    """For a location that a run remembers, which is absolute unless it is on the Hub."""
    path = Path(location)
    return path.is_absolute() and not (path.exists() or (is_glob(location) and _matches(path)))


def _matches(pattern: Path) -> list[Path]:
    names = glob.glob(str(pattern), recursive=True)  # noqa: PTH207  (Path.glob refuses absolute patterns)
    return sorted(file for file in map(Path, names) if file.is_file())


def _source_records(source: DataSource, max_rows: int | None) -> Iterator[Record]:
    files = local_files(source.path)
    if files is None:
        rows = _copied_rows(copy) if (copy := _copy_of(source, max_rows)).exists() else _hub_rows(source)
        yield from (Record(f"row {number}", row) for number, row in enumerate(rows, 1))
        return
    root = Path(os.path.commonpath([file.absolute().parent for file in files]))
    for file in files:
        name = f"{file.absolute().relative_to(root)} " if len(files) > 1 else ""
        yield from (record._replace(place=name + record.place) for record in file_records(file, source))


def _copy_of(source: DataSource, max_rows: int | None) -> Path:
    request = source.path, max_rows, source.subset, source.split
    return Path(constants.HF_ASSETS_CACHE) / "specalign" / "prompts" / f"{digest(request)}.jsonl"


def _copied_rows(path: Path) -> Iterator[Any]:
    with path.open(encoding="utf-8") as file:
        yield from map(json.loads, file)


def _hub_rows(source: DataSource) -> Iterator[dict[str, Any]]:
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
