"""Starts specalign's own processes faster. A user's process keeps its garbage collector as it is."""

import atexit
import functools
import gc
import importlib
import sys
from types import ModuleType


def freeze_gc() -> None:
    """Hides all that exists now. A full collection would spend half a second on what torch and transformers import."""
    gc.freeze()
    # Triton reports what the exit cannot collect as leaks.
    atexit.register(gc.unfreeze)


@functools.cache
def import_and_freeze(name: str) -> ModuleType:
    """Cached, since a sweep's next job would otherwise hide the last one's garbage too."""
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        freeze_gc()
        gc.enable()


def main_command(module: str, *arguments: str) -> list[str]:
    """The command line of a new process that calls the module's `main`."""
    return [sys.executable, "-m", __name__, module, *arguments]


if __name__ == "__main__":
    import_and_freeze(sys.argv[1]).main(*sys.argv[2:])
