"""Counts what a round costs a GPU's host: the operations that it dispatches, and the times that it waits."""

import os
from collections import Counter
from functools import cache

import pytest
import tiny
import torch
from test_graphs import CASES, SAMPLED, make_decoder
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from specalign.decoding.request import Request
from specalign.decoding.sampling import SamplingParams

BOTH_SAMPLINGS = pytest.mark.parametrize("sampling", [SamplingParams(), SAMPLED], ids=["greedy", "sampled"])
NUM_ROUNDS = 4


class Operations(TorchDispatchMode):
    """Counts the PyTorch operations that are dispatched."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += 1
        return operation(*args, **(kwargs or {}))


class HostReads(TorchFunctionMode):
    """Counts the calls that make the host wait on a GPU: reads, and blocking copies of host data."""

    READS = ("tolist", "item", "cpu", "numpy", "nonzero", "equal", "__bool__", "__int__", "__float__", "__index__")

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        kwargs = kwargs or {}
        indices = (args[1] if isinstance(args[1], tuple) else args[1:2]) if name.endswith("etitem__") else ()
        has_odd_index = any(isinstance(i, list) or getattr(i, "dtype", None) is torch.bool for i in indices)
        if name in self.READS or has_odd_index or (name in ("tensor", "as_tensor") and "device" in kwargs):
            self.calls[name] += 1
        return function(*args, **kwargs)


@cache
def stock_target(zoo):
    return tiny.load(zoo.folder("llama"), linear="stock", layers="stock")


def run_rounds(decoder, batch_size, sampling, counter):
    """Prefills a batch, and then runs a few of its rounds inside `counter`. Returns its sequences."""
    # The prompts repeat themselves, so that lookup has something to draft.
    prompts = [prompt * 2 for prompt in tiny.random_prompts(batch_size)]
    requests = [Request(prompt, 200, sampling, seed=index) for index, prompt in enumerate(prompts)]
    decoder.policy.reset()
    decode_loop = decoder.run(requests, batch_size)

    sequences = [next(decode_loop) for _ in range(batch_size)]
    with counter:
        for _ in range(NUM_ROUNDS * batch_size):
            next(decode_loop)
    decode_loop.close()
    return sequences


@pytest.mark.sample(13)
@BOTH_SAMPLINGS
@pytest.mark.parametrize(("drafter", "shape"), [case for case in CASES if "auto" not in str(case[1])])
def test_a_round_of_32_sequences_dispatches_about_as_many_operations_as_one_of_2(zoo, drafter, shape, sampling):
    decoder = make_decoder(zoo, stock_target(zoo), drafter, shape)
    small = Operations()
    large = Operations()

    run_rounds(decoder, 2, sampling, small)
    run_rounds(decoder, 32, sampling, large)

    assert 100 * NUM_ROUNDS < large.count <= 1.3 * small.count


@BOTH_SAMPLINGS
@pytest.mark.parametrize(("drafter", "shape"), CASES)
@pytest.mark.parametrize("batch_size", [1, 5])
def test_the_host_waits_once_a_round(zoo, batch_size, drafter, shape, sampling):
    reads = HostReads()
    sequences = run_rounds(make_decoder(zoo, stock_target(zoo), drafter, shape), batch_size, sampling, reads)

    assert reads.calls == {"numpy": NUM_ROUNDS}
    if drafter in tiny.DRAFTERS:
        assert any(sequence.rounds_by_drafter[0] for sequence in sequences)


@pytest.fixture
def fused_verifier(monkeypatch):
    """Returns the verifier that a GPU uses, running under Triton's interpreter.

    The interpreter executes a kernel on the host, which a GPU does not, so `HostReads` is turned off for each launch.
    It still sees all the Python code around the launches.
    """
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("with a GPU, test_cuda_graphs_are_exact_and_sync_once_a_round counts the real waits")
    from specalign.kernels.verify_triton import verify_fused

    launch = interpreter.InterpretedFunction.run

    def launch_uncounted(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", launch_uncounted)
    return verify_fused


@pytest.mark.slow
@BOTH_SAMPLINGS
@pytest.mark.parametrize(("drafter", "shape"), [("distill", 3), ("eagle3", "tree:8x3"), ("dspark", "auto+lookup")])
def test_the_host_waits_once_a_round_with_the_fused_verifier(zoo, fused_verifier, drafter, shape, sampling):
    decoder = make_decoder(zoo, stock_target(zoo), drafter, shape)
    decoder.rejection_sampler.verifier = fused_verifier
    reads = HostReads()

    run_rounds(decoder, 2, sampling, reads)

    assert reads.calls == {"numpy": NUM_ROUNDS}
