"""Compiles the C kernels in c/ for this CPU, caches the library on disk, and loads it."""

import ctypes
import functools
import logging
import os
import platform
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from specalign.utils.digests import digest
from specalign.utils.errors import first_line
from specalign.utils.files import hidden_sibling
from specalign.utils.paths import cache_folder

log = logging.getLogger(__name__)

_LIBRARY_SOURCE = Path(__file__).with_name("c") / "library.c"

# The number of fp32 lanes in a vector, and then the compiler flags. The names for x86 are PyTorch's.
_INSTRUCTION_SETS: dict[str, tuple[Any, ...]] = {
    "AVX512": (16, "-mavx512f", "-mavx512bw", "-mfma"),
    "AVX2": (8, "-mavx2", "-mfma"),
    "NEON": (4,),
}

_POINTER = ctypes.c_void_p
_INT = ctypes.c_int64
# The argument types of each function in c/library.c. The last argument is always the number of threads.
_ARGUMENT_TYPES = {
    "fits_bf16": [_POINTER, _INT, _INT],
    "pack": [_POINTER, _POINTER, _INT],
    "linear": [_POINTER, _POINTER, _POINTER, _INT, _INT],
    "decoder_layers": [_POINTER, _INT, _POINTER, _POINTER, _POINTER, _INT],
    "rescore_shortlist": [_POINTER] * 4 + [_INT] * 4,
    "divergence": [_POINTER] * 11 + [_INT] * 3,
}

# A message quotes at most this many characters of the compiler's errors.
_MAX_QUOTE_LENGTH = 200


@dataclass(frozen=True)
class NativeKernel:
    """Holds the loaded C library."""

    lanes: int  # the number of fp32 values in one vector
    library: ctypes.CDLL


@dataclass(frozen=True)
class NativeUnavailable:
    """Says why this machine cannot run the C library."""

    reason: str


@functools.cache
def load_native(instruction_set: str | None = None) -> NativeKernel | NativeUnavailable:
    """Loads the C library for an instruction set, which is this CPU's by default.

    A failure is returned and not raised, so that it is cached too, and the compiler runs at most once in a process.
    """
    instruction_set = instruction_set or _own_instruction_set()
    if instruction_set not in _INSTRUCTION_SETS:
        return NativeUnavailable(
            f"the native kernel needs AVX2, AVX-512 or NEON, and this CPU reports {instruction_set}"
        )

    try:
        library = _build_with_threads(compiler_flags(instruction_set))
    except subprocess.CalledProcessError as error:
        return NativeUnavailable(f"the native kernel did not compile: {_first_error(error)}")
    except OSError as error:
        return NativeUnavailable(f"the native kernel needs a C compiler and a writable cache: {first_line(error)}")

    for name, argument_types in _ARGUMENT_TYPES.items():
        getattr(library, name).argtypes = argument_types
    return NativeKernel(lanes=_INSTRUCTION_SETS[instruction_set][0], library=library)


def compiler_flags(instruction_set: str) -> list[str]:
    lanes, *flags = _INSTRUCTION_SETS[instruction_set]
    return [f"-DLANES={lanes}", *flags, "-ffp-contract=fast"]


def _own_instruction_set() -> str:
    # Every 64-bit Arm CPU has NEON, and PyTorch has no name for it.
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "NEON"
    return torch.backends.cpu.get_cpu_capability()


def _build_with_threads(flags: list[str]) -> ctypes.CDLL:
    """Prefers OpenMP, whose threads the library then shares with PyTorch."""
    if sys.platform == "darwin":
        reason = "on macOS, a second OpenMP runtime beside PyTorch's aborts the process"
    else:
        try:
            return build(_LIBRARY_SOURCE, "-fopenmp", *flags)
        except subprocess.CalledProcessError as error:
            reason = f"they did not compile with OpenMP: {_first_error(error)}"
        except OSError as error:
            reason = f"their OpenMP build did not load: {first_line(error)}"

    library = build(_LIBRARY_SOURCE, "-pthread", *flags)
    log.info("The native kernels use their own thread pool, since %s.", reason)
    return library


def _first_error(failure: subprocess.CalledProcessError) -> str:
    """Quotes the compiler, without the chain of included files that it prints first."""
    output = failure.stderr.strip()
    line = next((line for line in output.splitlines() if "error" in line), output)
    return line.replace(f"{_LIBRARY_SOURCE.parent}/", "")[:_MAX_QUOTE_LENGTH]


def build(source: Path, *flags: str) -> ctypes.CDLL:
    """Compiles a C file to a shared library, and loads it.

    The cached library is reused until the command, the source or a header in the source's folder changes.
    """
    compiler = shlex.split(os.environ.get("CC") or "cc")
    command = [*compiler, "-O3", "-shared", "-fPIC", *flags]
    headers = sorted(source.parent.glob("*.h"))
    contents = [path.read_text() for path in (source, *headers)]
    library_path = cache_folder() / f"{source.stem}-{digest([command, contents])}.so"

    if not library_path.exists():
        # The rename is atomic, so another process never loads a half-written library.
        staging = hidden_sibling(library_path)
        subprocess.run([*command, str(source), "-o", str(staging), "-lm"], check=True, capture_output=True, text=True)
        staging.replace(library_path)
    return ctypes.CDLL(str(library_path))
