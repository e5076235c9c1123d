"""Detects damaged and half-written checkpoints, by a checksum of each file."""

import functools
import logging
from pathlib import Path

from specalign.drafters.formats.manifest import CHECKSUMS
from specalign.utils.digests import checksum
from specalign.utils.errors import UserError
from specalign.utils.files import read_json, write_json

log = logging.getLogger(__name__)


def write_checksums(folder: Path) -> None:
    """Records a checksum of each file that is directly in `folder`."""
    files = [path for path in sorted(folder.iterdir()) if path.is_file()]
    write_json(folder / CHECKSUMS, {path.name: checksum(path) for path in files})


def is_intact(folder: Path) -> bool:
    """Returns whether the files match their checksums, and warns if not.

    The files are read, and the warning is logged, only once until a file changes.
    """
    try:
        stats = {path.name: path.stat() for path in sorted(folder.glob("*"))}
    except FileNotFoundError:
        return False  # a training that is still running has just pruned this checkpoint
    file_versions = tuple((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())
    return _check_once(folder, file_versions)


@functools.cache
def _check_once(folder: Path, file_versions: object) -> bool:
    """Checks the folder. `file_versions` is only there to be part of the cache's key."""
    damage = _describe_damage(folder)
    if damage:
        log.warning("%s is damaged or half-written (%s), and is passed over.", folder, damage)
    return damage is None


def _describe_damage(folder: Path) -> str | None:
    try:
        expected_checksums = read_json(folder / CHECKSUMS)
    except UserError:
        return f"{CHECKSUMS} is missing or unreadable"

    for name, expected in expected_checksums.items():
        try:
            if checksum(folder / name) != expected:
                return f"{name} has changed"
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
    return None
