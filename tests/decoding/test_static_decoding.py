"""Tests the GPU's decoding path as far as a CPU can, by recording and replaying operations, and then on a GPU."""

import os
import warnings
from collections import Counter
from functools import partial

import pytest
import tiny
import torch
from test_decoder import CHAIN, OTHER_FAMILIES, PROMPT, TREE, assert_exact
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from specalign import UserError
from specalign.decoding.lookup import LookupProposer
from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.timing import benchmark_interleaved
from specalign.kernels.graphs import Graphs

CASES = [(None, 3), ("lookup", 3), ("distill", 3), ("medusa", "tree:8x3")]
CASES += [("eagle3", 3), ("eagle3", "tree:8x3"), ("eagle1", 3), ("dspark", 3), ("dspark", "tree:8x3")]
SAMPLED = SamplingParams(1.0, top_k=40, top_p=0.9, repetition_penalty=1.1)
# Part of the reason why a family's layers are not compiled. Every other family in OTHER_FAMILIES must be compiled.
REFUSAL_REASONS = {"llama4_text": "has no attribute 'get_seq_length'"}


def load_compiled(folder):
    return tiny.load(folder, linear="stock", layers="compiled")


def make_decoder(zoo, target, drafter, shape):
    proposer = LookupProposer(target) if drafter == "lookup" else None
    if drafter in tiny.DRAFTERS:
        proposer = StoredDrafter.open(zoo.trained("llama", drafter)[1]).load(target)
    return Decoder(target, proposer, DraftShape.parse(shape))


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "adapter"])
def test_replayed_steps_are_exact(zoo, recorded, family):
    target = load_compiled(zoo.folder(family))
    for shape in (CHAIN, TREE):
        assert_exact(target, zoo.reference(family), shape)
    assert recorded["replays"] > recorded["captures"]


@pytest.mark.parametrize(("drafter", "shape"), CASES)
def test_replayed_drafters_take_the_same_rounds(zoo, recorded, drafter, shape):
    compiled = make_decoder(zoo, load_compiled(zoo.folder("llama")), drafter, shape)
    eager = make_decoder(zoo, zoo.target("llama"), drafter, shape)
    # The long prompt makes the cache grow and move between two requests of the same width.
    for prompt in (zoo.rows("llama")[0].prompt_ids, PROMPT * 20, [5], PROMPT):
        replayed = compiled.decode(prompt, 16, SamplingParams())
        expected = eager.decode(prompt, 16, SamplingParams())
        assert (replayed.token_ids, replayed.rounds) == (expected.token_ids, expected.rounds)
    assert compiled.kernel_path["layers"] == "compiled"
    assert recorded["replays"] > 20


def test_a_capture_is_never_timed(zoo, recorded):
    decoder = make_decoder(zoo, load_compiled(zoo.folder("llama")), "eagle3", 3)
    decoder.clock = lambda: Graphs.num_captures
    before = Graphs.num_captures
    (outputs,) = benchmark_interleaved([decoder], [PROMPT, PROMPT * 20], 16, SamplingParams(), (), 0, "")
    assert Graphs.num_captures > before
    assert [output.decode_seconds for output in outputs] == [0, 0]


def test_a_model_that_reads_its_length_on_the_host_is_not_captured(zoo, recorded, caplog):
    def load(layers):
        target = tiny.load(zoo.folder("llama"), linear="stock", layers="compiled")
        object.__setattr__(target.placement, "layer_kernel", layers)
        norm = target.model.model.norm
        norm.register_forward_hook(lambda _, args, output: output * (1 + 0 * float(output.sum())))
        return target

    with pytest.raises(UserError, match="failed a trial"):
        Decoder(load("compiled"))
    decoder = Decoder(load("auto"))
    assert "failed a trial" in decoder.kernel_path["layers"]
    assert "failed a trial" in caplog.text
    assert decoder.decode(PROMPT, 9, SamplingParams()).token_ids == tiny.reference_answer(
        zoo.reference("llama"), PROMPT, 9
    )


@pytest.fixture
def compilations(monkeypatch):
    """Runs Dynamo as on a GPU, but with a backend that only counts the graphs and runs them unchanged."""
    graphs = []
    torch.compiler.reset()
    monkeypatch.setattr("specalign.target.static_cache.MIN_WIDTH", 32)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(1) or graph))
    return graphs


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "gpt2"])
def test_layers_compile_whole_and_never_again(zoo, compilations, family):
    """`fullgraph=True` makes a graph break an error."""
    target = load_compiled(zoo.folder(family))
    Decoder(target)
    # One for a single token and one for several serve every layer.
    assert len(compilations) == 2
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in (CHAIN, TREE):
            assert_exact(target, zoo.reference(family), shape)
        Decoder(target).decode(PROMPT, 9, SamplingParams())


@pytest.mark.slow
def test_inductor_is_exact(zoo):
    target = load_compiled(zoo.folder("llama"))
    for shape in (CHAIN, TREE):
        assert_exact(target, zoo.reference("llama"), shape)


@pytest.mark.slow
@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_other_architectures_are_replayed_exactly_or_refused(tmp_path, recorded, family):
    target = load_compiled(tiny.make_model(tmp_path, family, **OTHER_FAMILIES[family]))
    object.__setattr__(target.placement, "layer_kernel", "auto")
    # Making a decoder runs the trial of the compiled layers, whose replays must not count.
    Decoder(target)
    num_trial_replays = recorded["replays"]

    assert_exact(target, AutoModelForCausalLM.from_pretrained(tmp_path), TREE)

    if family in REFUSAL_REASONS:
        assert target.layer_path.name == "stock"
        assert REFUSAL_REASONS[family] in target.layer_path.reason
    else:
        assert (target.layer_path.name, target.layer_path.reason) == ("compiled", None)
        assert recorded["replays"] - num_trial_replays > 10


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


def expected_waits(drafter, decoder, rounds):
    """Expects one wait a round. Only DSpark's chains have confidences, which add one read after the last round."""
    return len(rounds) + (drafter == "dspark" and not decoder.shape.is_tree)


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


@pytest.mark.parametrize("sampling", [SamplingParams(), SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize(("drafter", "shape"), CASES)
def test_the_host_waits_once_a_round(zoo, recorded, fused_verifier, drafter, shape, sampling):
    decoder = make_decoder(zoo, load_compiled(zoo.folder("llama")), drafter, shape)
    decoder.rejection_sampler.verifier = fused_verifier
    prompt = zoo.rows("llama")[0].prompt_ids

    with HostReads() as prefill_only:
        decoder.decode(prompt, 1, sampling, seed=0)
    with HostReads() as with_rounds:
        rounds = decoder.decode(prompt, 16, sampling, seed=0).rounds

    assert with_rounds.calls - prefill_only.calls == {"tolist": expected_waits(drafter, decoder, rounds)}


@pytest.mark.gpu
@pytest.mark.parametrize("sampling", [SamplingParams(), SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize(("drafter", "shape"), CASES)
def test_cuda_graphs_are_exact_and_sync_once_a_round(zoo, drafter, shape, sampling):
    graphed = make_decoder(zoo, tiny.load(zoo.folder("llama"), "cuda", layers="compiled"), drafter, shape)
    eager = make_decoder(zoo, tiny.load(zoo.folder("llama"), "cuda", layers="stock"), drafter, shape)
    prompt = zoo.rows("llama")[0].prompt_ids
    counts = []
    expected = eager.decode(prompt, 24, sampling, seed=0)
    assert graphed.decode(prompt, 24, sampling, seed=0).token_ids == expected.token_ids
    num_captures = Graphs.num_captures
    for length in (1, 24):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            replayed = graphed.decode(prompt, length, sampling, seed=0)
            torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("called a synchronizing" in str(warning.message) for warning in caught))
    assert (replayed.token_ids, replayed.rounds) == (expected.token_ids, expected.rounds)
    assert counts[1] - counts[0] == expected_waits(drafter, graphed, replayed.rounds)
    assert Graphs.num_captures == num_captures
