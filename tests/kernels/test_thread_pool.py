"""The choice of instruction set and threads, and the thread pool that replaces OpenMP."""

import logging
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny import needs_x86

from specalign.kernels import native
from specalign.kernels.linear import PanelLinear

pytestmark = needs_x86


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return PanelLinear(torch.randn(70, 300), None, native.load_native("narrow"))


def run_on(layer, x, num_threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: num_threads)
    return layer(x)


def test_any_team_gives_the_same_bits_also_after_its_workers_slept(layer, monkeypatch):
    x = torch.randn(29, 300)
    expected = run_on(layer, x, 1, monkeypatch)
    for num_threads in (2, 5, 3, 1, 20, 2):
        assert torch.equal(run_on(layer, x, num_threads, monkeypatch), expected)
        time.sleep(0.02)


def test_python_threads_may_call_at_once(layer, monkeypatch):
    inputs = torch.randn(200, 3, 300)
    expected = run_on(layer, inputs, 3, monkeypatch)
    with ThreadPoolExecutor(4) as pool:
        assert torch.equal(torch.stack(list(pool.map(layer, inputs))), expected)


def test_a_forked_process_starts_its_own_workers(layer, monkeypatch):
    x = torch.randn(3, 300)
    expected = run_on(layer, x, 3, monkeypatch)

    def check():
        assert torch.equal(layer(x), expected)

    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_a_compiler_without_openmp_gets_the_pool_and_the_log_says_so(monkeypatch, tmp_path, caplog):
    compiler = tmp_path / "cc"
    compiler.write_text('#!/bin/sh\ncase "$*" in *-fopenmp*) echo "no omp.h" >&2; exit 1;; esac\nexec cc "$@" -O0\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with caplog.at_level(logging.INFO, "specalign"):
        kernel = native.load_native.__wrapped__("AVX2")

    assert "own thread pool" in caplog.text and "no omp.h" in caplog.text
    weight = torch.randn(40, 9)
    torch.testing.assert_close(PanelLinear(weight, None, kernel)(torch.eye(9)), weight.T)


@pytest.mark.parametrize(
    ("system", "machine", "flag"), [("darwin", "arm64", "-pthread"), ("linux", "aarch64", "-fopenmp")]
)
def test_arm_machines_are_built_for_neon(monkeypatch, system, machine, flag):
    library = native.load_native("narrow").library
    builds = []
    monkeypatch.setattr(native, "build", lambda source, *flags: builds.append(flags) or library)
    monkeypatch.setattr(native.platform, "machine", lambda: machine)
    monkeypatch.setattr(native.sys, "platform", system)

    assert native.load_native.__wrapped__().lanes == 4
    assert builds == [(flag, "-DLANES=4", "-ffp-contract=fast")]
