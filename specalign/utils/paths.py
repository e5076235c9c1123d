"""Finds specalign's bundled files and cache folder, and answers questions about a path."""

import os
import shutil
from pathlib import Path


def bundled(name: str) -> Path:
    """Returns the shipped folder `conf` or `data`. It is inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "_bundled" / name
    return in_wheel if in_wheel.is_dir() else package.parent / name


def cache_folder() -> Path:
    """Returns the user's folder for files that specalign can build again, such as compiled kernels and timings."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_home) / "specalign"


def is_glob(location: str) -> bool:
    """Returns whether the location contains a wildcard."""
    return any(wildcard in location for wildcard in "*?[")


def nearest_existing(path: Path) -> Path:
    """Returns the resolved path if it exists, and otherwise its nearest ancestor that does."""
    path = path.resolve()
    return next(candidate for candidate in (path, *path.parents) if candidate.exists())


def folder_bytes(folder: Path) -> int:
    """Returns the size of the files in a folder and its subfolders, which is 0 if it does not exist."""
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def free_bytes(path: Path) -> int:
    """Returns the free space on the file system that holds `path`, or that will hold it once it is created."""
    return shutil.disk_usage(nearest_existing(path)).free
