"""Speeds up the processes that specalign starts, by keeping the garbage collector away from imported modules.

A user's process that imports specalign as a library keeps its garbage collector as it is.
"""

import atexit
import functools
import gc
import importlib
import sys
from types import ModuleType


def freeze_gc() -> None:
    """Exempts every object that exists now from garbage collection.

    Each full collection would otherwise spend half a second on the objects that torch and transformers import.
    """
    gc.freeze()
    # Triton reports objects that cannot be collected at exit as leaks.
    atexit.register(gc.unfreeze)


@functools.cache
def import_and_freeze(name: str) -> ModuleType:
    """Imports a module with the garbage collector off, and then calls `freeze_gc`.

    The result is cached, because a sweep's next job would otherwise freeze the previous job's garbage too.
    """
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        freeze_gc()
        gc.enable()


def main_command(module: str, *arguments: str) -> list[str]:
    """Returns the command line of a new process that imports `module` this way, and calls its `main(*arguments)`."""
    return [sys.executable, "-m", __name__, module, *arguments]


if __name__ == "__main__":
    module_name, *main_arguments = sys.argv[1:]
    import_and_freeze(module_name).main(*main_arguments)
