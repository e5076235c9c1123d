"""The NEON kernels under qemu, against the x86 kernels that the other tests compare with PyTorch."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from tiny import needs_x86

from specalign.kernels import native

ARM_COMPILER = "aarch64-linux-gnu-gcc"
QEMU = "qemu-aarch64"

pytestmark = [
    pytest.mark.slow,
    needs_x86,
    pytest.mark.skipif(not all(map(shutil.which, (ARM_COMPILER, QEMU))), reason=f"needs {ARM_COMPILER} and {QEMU}"),
]


def compile_program(path, compiler, *flags):
    source = Path(__file__).with_name("run_kernels.c")
    include = f"-I{native._LIBRARY_SOURCE.parent}"
    subprocess.run([compiler, "-O3", "-static", include, *flags, source, "-o", path, "-lm"], check=True)
    return path


def results_of(*command):
    return np.frombuffer(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout, np.float32)


@pytest.fixture(scope="module")
def on_x86(tmp_path_factory):
    path = tmp_path_factory.mktemp("x86") / "run_kernels"
    return results_of(compile_program(path, "cc", "-fopenmp", *native.compiler_flags("AVX2")), "2")


@pytest.mark.parametrize("threads_flag", ["-fopenmp", "-pthread"])
def test_neon_gives_the_results_of_avx2_with_the_same_bits_on_any_threads(on_x86, tmp_path, threads_flag):
    program = compile_program(tmp_path / "run_kernels", ARM_COMPILER, threads_flag, *native.compiler_flags("NEON"))
    on_one_thread = results_of(QEMU, program, "1")

    assert len(on_x86) > 50_000 and np.isfinite(on_x86).all()
    np.testing.assert_allclose(on_one_thread, on_x86, atol=2e-5, rtol=1e-5)
    np.testing.assert_array_equal(results_of(QEMU, program, "3"), on_one_thread)
