"""Builds panel_linear.c for this CPU, and caches the library."""

import ctypes
import functools
import os
import shlex
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from specalign.errors import summary
from specalign.files import digest, hidden_sibling

_SOURCE = Path(__file__).with_name("panel_linear.c")
_INSTRUCTION_SETS = {"AVX512": (16, "-mavx512f"), "AVX2": (8, "-mavx2")}


@dataclass(frozen=True)
class NativeKernel:
    instruction_set: str
    lanes: int
    call: Callable[..., int]


@functools.cache
def load_native(instruction_set: str | None = None) -> NativeKernel | str:
    """The kernel, or the reason why this machine cannot have it."""
    instruction_set = instruction_set or torch.backends.cpu.get_cpu_capability()
    if instruction_set not in _INSTRUCTION_SETS:
        return f"the native kernel needs AVX2 or AVX-512, and this CPU reports {instruction_set}"
    lanes, flag = _INSTRUCTION_SETS[instruction_set]
    command = [*shlex.split(os.environ.get("CC") or "cc"), "-O3", "-shared", "-fPIC", "-fopenmp"]
    command += [flag, "-mfma", "-ffp-contract=fast"]
    try:
        call = ctypes.CDLL(str(_build(command))).panel_linear
    except subprocess.CalledProcessError as error:
        return f"the native kernel did not compile: {error.stderr.strip()[:200]}"
    except OSError as error:
        return f"the native kernel needs a C compiler with OpenMP and a writable cache: {summary(error)}"
    call.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 3 + [ctypes.c_int] * 2
    return NativeKernel(instruction_set, lanes, call)


def _build(command: list[str]) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "specalign"
    library = cache / f"panel_linear-{digest([command, _SOURCE.read_text()])}.so"
    if not library.exists():
        staging = hidden_sibling(library)
        subprocess.run([*command, str(_SOURCE), "-o", str(staging)], check=True, capture_output=True, text=True)
        staging.replace(library)
    return library
