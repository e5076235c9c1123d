"""Finds the vLLM that the environment variable VLLM names, such as the one of scripts/install_vllm_cpu.sh."""

import os
import shlex
from contextlib import contextmanager

import pytest
import tiny

from specalign.engines.vllm.process import VllmProcess
from specalign.engines.vllm.scratch import ScratchFolder

PROGRAM = os.environ.get("VLLM")
needs_vllm = pytest.mark.skipif(not PROGRAM, reason="needs the environment variable VLLM")

# Small enough for a CPU.
FLAGS = shlex.split(
    "--dtype float32 --enforce-eager --max-model-len 256 --max-num-seqs 8 --max-num-batched-tokens 512 "
    "--gpu-memory-utilization 0.2"
)


def settings(*further_flags):
    """Returns the settings with which specalign starts that vLLM."""
    return ["target.engine=vllm", f"vllm.command={PROGRAM}", f"vllm.args='{shlex.join([*FLAGS, *further_flags])}'"]


def make_target(folder):
    """Saves a tiny model with a head size that vLLM's CPU kernels take."""
    return tiny.make_model(folder, tokenizer=tiny.make_ascii_tokenizer(), head_dim=64)


@contextmanager
def serving(arguments, folder):
    """Runs `vllm` with these arguments, and yields its `VllmProcess`."""
    process = VllmProcess([PROGRAM, *arguments, *FLAGS], {}, ScratchFolder(str(folder)), folder / "vllm.log")
    try:
        process.wait_until_ready(timeout_seconds=400)
        yield process
    finally:
        process.stop()
