"""Compiles the C kernels in c/ for this CPU, caches the library on disk, and loads it."""

import ctypes
import functools
import os
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch

from specalign.utils.digests import digest
from specalign.utils.errors import first_line
from specalign.utils.files import hidden_sibling
from specalign.utils.paths import cache_folder

_LIBRARY_SOURCE = Path(__file__).with_name("c") / "library.c"

# By PyTorch's name for a CPU capability: the number of fp32 lanes in a vector, and then the compiler flags.
_INSTRUCTION_SETS = {
    "AVX512": (16, "-mavx512f"),
    "AVX2": (8, "-mavx2"),
}

_POINTER = ctypes.c_void_p
_INT = ctypes.c_int64
# The argument types of each function in c/library.c. The last argument is always the number of threads.
_ARGUMENT_TYPES = {
    "fits_bf16": [_POINTER, _INT, _INT],
    "pack": [_POINTER, _POINTER, _INT],
    "linear": [_POINTER, _POINTER, _POINTER, _INT, _INT],
    "decoder_layers": [_POINTER, _INT, _POINTER, _POINTER, _POINTER, _INT],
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
    instruction_set = instruction_set or torch.backends.cpu.get_cpu_capability()
    if instruction_set not in _INSTRUCTION_SETS:
        return NativeUnavailable(f"the native kernel needs AVX2 or AVX-512, and this CPU reports {instruction_set}")

    lanes, *flags = _INSTRUCTION_SETS[instruction_set]
    try:
        library = build(_LIBRARY_SOURCE, f"-DLANES={lanes}", *flags, "-mfma", "-ffp-contract=fast")
    except subprocess.CalledProcessError as error:
        return NativeUnavailable(f"the native kernel did not compile: {error.stderr.strip()[:_MAX_QUOTE_LENGTH]}")
    except OSError as error:
        return NativeUnavailable(
            f"the native kernel needs a C compiler with OpenMP and a writable cache: {first_line(error)}"
        )

    for name, argument_types in _ARGUMENT_TYPES.items():
        getattr(library, name).argtypes = argument_types
    return NativeKernel(lanes, library)


def build(source: Path, *flags: str) -> ctypes.CDLL:
    """Compiles a C file to a shared library, and loads it.

    The cached library is reused until the command, the source or a header in the source's folder changes.
    """
    compiler = shlex.split(os.environ.get("CC") or "cc")
    command = [*compiler, "-O3", "-shared", "-fPIC", "-fopenmp", *flags]
    headers = sorted(source.parent.glob("*.h"))
    contents = [path.read_text() for path in (source, *headers)]
    library_path = cache_folder() / f"{source.stem}-{digest([command, contents])}.so"

    if not library_path.exists():
        # The rename is atomic, so another process never loads a half-written library.
        staging = hidden_sibling(library_path)
        subprocess.run([*command, str(source), "-o", str(staging), "-lm"], check=True, capture_output=True, text=True)
        staging.replace(library_path)
    return ctypes.CDLL(str(library_path))
