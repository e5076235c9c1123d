"""Reads the raw rows of files, folders, globs and Hub data sets, and mixes several sources by weight."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from specalign.data.readers.hub import hub_records, save_local_copy
from specalign.data.readers.local_files import EXTENSIONS, file_records
from specalign.data.readers.records import Record
from specalign.data.readers.saved_datasets import is_saved_dataset, saved_dataset_records
from specalign.data.readers.text_formats import extension
from specalign.data.settings import DatasetSpec, DataSource
from specalign.utils.digests import digest
from specalign.utils.errors import require
from specalign.utils.paths import is_glob

log = logging.getLogger(__name__)

# Hidden and temporary files, and those that describe a data set.
_NOT_DATA = re.compile(r"[._~].*|(readme|licen[cs]e|notice|dataset_infos?|state)(\..*)?", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def read_records(dataset: DatasetSpec) -> Iterator[tuple[int, Record]]:
    """Yields each row with the index of its source. A mix follows the weights, and ends when any source runs out."""
    sources = dataset.sources
    is_mix = len(sources) > 1
    streams = [_source_records(source, dataset.max_rows) for source in sources]
    num_taken = [0] * len(sources)

    while sum(num_taken) != dataset.max_rows:
        index = _furthest_behind(sources, num_taken)
        record = next(streams[index], None)
        if record is None:
            if is_mix:
                counts = [f"{count} of {source.path}" for source, count in zip(sources, num_taken, strict=True)]
                log.warning(
                    "The mix ends where %s runs out, with these rows: %s.", sources[index].path, ", ".join(counts)
                )
            return

        num_taken[index] += 1
        if is_mix:
            record = replace(record, place=f"{dataset.labels[index]} {record.place}")
        yield index, record


def _furthest_behind(sources: Sequence[DataSource], num_taken: list[int]) -> int:
    """Returns the index of the source that has given the fewest rows for its weight."""
    # Adding half a row lets the weights order the first rows too.
    return min(range(len(sources)), key=lambda index: (num_taken[index] + 0.5) / sources[index].weight)


def _source_records(source: DataSource, max_rows: int | None) -> Iterator[Record]:
    files = find_local_files(source.path)
    if files is None:
        yield from hub_records(source, max_rows)
        return
    if is_saved_dataset(folder := Path(source.path).expanduser()):
        yield from saved_dataset_records(folder, source)
        return

    root = Path(os.path.commonpath([file.absolute().parent for file in files]))
    for file in files:
        prefix = f"{file.absolute().relative_to(root)} " if len(files) > 1 else ""
        for record in file_records(file, source):
            yield replace(record, place=prefix + record.place) if prefix else record


def stamp_files(dataset_spec: DatasetSpec) -> str | None:
    """Returns a digest that changes whenever the data set's files or settings do, without reading the files.

    It is None if a source is on the Hub.
    """
    stamps = []
    for source in dataset_spec.sources:
        files = find_local_files(source.path)
        if files is None:
            return None
        for file in files:
            stat = file.stat()
            # A tool that restores the time of modification cannot restore that of the last change.
            stamps.append([str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])

    # A later command spells the same paths in full. Only their last parts reach the prompts, as labels.
    sources = tuple(replace(source, path=Path(source.path).name) for source in dataset_spec.sources)
    return digest([asdict(replace(dataset_spec, sources=sources)), stamps])


def download_rows(dataset_spec: DatasetSpec) -> None:
    """Saves the rows of each Hub data set among the sources, so that `read_records` needs no network."""
    for source in dataset_spec.sources:
        if find_local_files(source.path) is None:
            save_local_copy(source, dataset_spec.max_rows)


def find_local_files(location: str) -> list[Path] | None:
    """Returns the files that a path or a glob names, or None if the location may be a Hub data set."""
    path = Path(location).expanduser()
    if path.is_dir() and is_saved_dataset(path):
        return sorted(file for file in path.rglob("*") if file.is_file())
    if path.is_dir():
        files = _data_files_in(path)
        require(files, f"The folder {location} has no file of these kinds: {', '.join(EXTENSIONS)}.")
        return files

    if path.exists():
        require(path.is_file(), f"{location} is a pipe or a device, and prompts are read more than once. Give a file.")
        return [path]

    if is_glob(location):
        files = _files_matching(path)
        require(files, f"No file matches {location}.")
        return files

    require(
        _HUB_ID.fullmatch(location) and extension(path) not in EXTENSIONS,
        f"{location} does not exist. Give a file, a folder, a glob, or a Hub data set as ORG/NAME.",
    )
    return None


def is_gone(location: str) -> bool:
    """Returns whether a run's recorded location no longer has files. Such a location is absolute, or a Hub id."""
    path = Path(location)
    if not path.is_absolute() or path.exists():
        return False
    return not (is_glob(location) and _files_matching(path))


def _data_files_in(folder: Path) -> list[Path]:
    files = []
    for path in folder.rglob("*"):
        is_ignored = any(_NOT_DATA.fullmatch(part) for part in path.relative_to(folder).parts)
        if path.is_file() and extension(path) in EXTENSIONS and not is_ignored:
            files.append(path)
    return sorted(files)


def _files_matching(pattern: Path) -> list[Path]:
    names = glob.glob(str(pattern), recursive=True)  # noqa: PTH207  (Path.glob refuses absolute patterns)
    return sorted(path for path in map(Path, names) if path.is_file())
