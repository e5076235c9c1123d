"""Builds the C kernels for this CPU, and caches the library."""

import ctypes
import functools
import os
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch

from specalign.utils.errors import first_line
from specalign.utils.files import cache_folder, digest, hidden_sibling

_LIBRARY = Path(__file__).with_name("c") / "library.c"
_INSTRUCTION_SETS = {"AVX512": (16, "-mavx512f"), "AVX2": (8, "-mavx2")}


# Each function's numbers of pointer and then of integer arguments, the last of which is the number of threads.
_SIGNATURES = {"fits_bf16": (1, 2), "pack": (2, 1), "linear": (3, 2), "decoder_layer": (4, 1), "divergence": (11, 3)}


@dataclass(frozen=True)
class NativeKernel:
    lanes: int
    library: ctypes.CDLL


@functools.cache
def load_native(instruction_set: str | None = None) -> NativeKernel | str:
    """The kernel, or the reason why this machine cannot have it."""
    instruction_set = instruction_set or torch.backends.cpu.get_cpu_capability()
    if instruction_set not in _INSTRUCTION_SETS:
        return f"the native kernel needs AVX2 or AVX-512, and this CPU reports {instruction_set}"
    lanes, *flags = _INSTRUCTION_SETS[instruction_set]
    try:
        library = build(_LIBRARY, f"-DLANES={lanes}", *flags, "-mfma", "-ffp-contract=fast")
    except subprocess.CalledProcessError as error:
        return f"the native kernel did not compile: {error.stderr.strip()[:200]}"
    except OSError as error:
        return f"the native kernel needs a C compiler with OpenMP and a writable cache: {first_line(error)}"
    for name, (num_pointers, num_integers) in _SIGNATURES.items():
        getattr(library, name).argtypes = [ctypes.c_void_p] * num_pointers + [ctypes.c_int64] * num_integers
    return NativeKernel(lanes, library)


def build(source: Path, *flags: str) -> ctypes.CDLL:
    """Compiles again only when the command, the source or a header beside it has changed."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), "-O3", "-shared", "-fPIC", "-fopenmp", *flags]
    texts = [path.read_text() for path in (source, *sorted(source.parent.glob("*.h")))]
    library = cache_folder() / f"{source.stem}-{digest([command, texts])}.so"
    if not library.exists():
        staging = hidden_sibling(library)
        subprocess.run([*command, str(source), "-o", str(staging), "-lm"], check=True, capture_output=True, text=True)
        staging.replace(library)
    return ctypes.CDLL(str(library))
