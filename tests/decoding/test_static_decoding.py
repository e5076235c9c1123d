"""The GPU's decoding path, as far as a CPU can prove it, and then on a GPU."""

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


def static(folder):
    return tiny.load(folder, linear="stock", layers="compiled")


def make_decoder(zoo, target, drafter, shape):
    proposer = LookupProposer(target) if drafter == "lookup" else None
    if drafter in tiny.DRAFTERS:
        proposer = StoredDrafter.open(zoo.trained("llama", drafter)[1]).load(target)
    return Decoder(target, proposer, DraftShape.parse(shape))


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "adapter"])
def test_replayed_steps_are_exact(zoo, recorded, family):
    target = static(zoo.folder(family))
    for shape in (CHAIN, TREE):
        assert_exact(target, zoo.reference(family), shape)
    assert recorded["replays"] > recorded["captures"]


@pytest.mark.parametrize(("drafter", "shape"), CASES)
def test_replayed_drafters_take_the_same_rounds(zoo, recorded, drafter, shape):
    ours, usual = (make_decoder(zoo, t, drafter, shape) for t in (static(zoo.folder("llama")), zoo.target("llama")))
    # The long prompt makes the cache grow and move between two requests of the same width.
    for prompt in (zoo.rows("llama")[0].prompt_ids, PROMPT * 20, [5], PROMPT):
        replayed, expected = (decoder.decode(prompt, 16, SamplingParams()) for decoder in (ours, usual))
        assert (replayed.token_ids, replayed.rounds) == (expected.token_ids, expected.rounds)
    assert ours.kernel_path["layers"] == "compiled" and recorded["replays"] > 20


def test_a_capture_is_never_timed(zoo, recorded):
    decoder = make_decoder(zoo, static(zoo.folder("llama")), "eagle3", 3)
    decoder.clock, before = lambda: Graphs.num_captures, Graphs.num_captures
    (outputs,) = benchmark_interleaved([decoder], [PROMPT, PROMPT * 20], 16, SamplingParams(), (), 0, "")
    assert Graphs.num_captures > before and [output.decode_seconds for output in outputs] == [0, 0]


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
    assert "failed a trial" in decoder.kernel_path["layers"] and "failed a trial" in caplog.text
    assert decoder.decode(PROMPT, 9, SamplingParams()).token_ids == tiny.reference_answer(
        zoo.reference("llama"), PROMPT, 9
    )


@pytest.fixture
def compilations(monkeypatch):
    """Dynamo runs as on a GPU, and its graphs are counted and run as they are."""
    graphs = []
    torch.compiler.reset()
    monkeypatch.setattr("specalign.target.static_cache.MIN_WIDTH", 32)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(1) or graph))
    return graphs


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "gpt2"])
def test_layers_compile_whole_and_never_again(zoo, compilations, family):
    """`fullgraph=True` makes a graph break an error."""
    target = static(zoo.folder(family))
    Decoder(target)
    # One for a single token and one for several serve every layer.
    assert len(compilations) == 2
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in (CHAIN, TREE):
            assert_exact(target, zoo.reference(family), shape)
        Decoder(target).decode(PROMPT, 9, SamplingParams())


@pytest.mark.slow
def test_inductor_is_exact(zoo):
    target = static(zoo.folder("llama"))
    for shape in (CHAIN, TREE):
        assert_exact(target, zoo.reference("llama"), shape)


@pytest.mark.slow
@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_other_architectures_are_replayed_exactly_or_refused(tmp_path, recorded, family):
    target = static(tiny.make_model(tmp_path, family, **OTHER_FAMILIES[family]))
    object.__setattr__(target.placement, "layer_kernel", "auto")
    assert_exact(target, AutoModelForCausalLM.from_pretrained(tmp_path), TREE)
    assert target.layer_path.name == "compiled" or target.layer_path.reason


class HostReads(TorchFunctionMode):
    """Counts the calls that make the host wait on a GPU: reads, and blocking copies of host data."""

    READS = ("tolist", "item", "cpu", "numpy", "nonzero", "equal", "__bool__", "__int__", "__float__", "__index__")

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        indices = (args[1] if isinstance(args[1], tuple) else args[1:2]) if name.endswith("etitem__") else ()
        has_odd_index = any(isinstance(i, list) or getattr(i, "dtype", None) is torch.bool for i in indices)
        if name in self.READS or has_odd_index or (name in ("tensor", "as_tensor") and "device" in kwargs):
            self.calls[name] += 1
        return function(*args, **kwargs)


def expected_waits(drafter, decoder, rounds):
    """Only DSpark's chains have confidences, which are read once, after the last round."""
    return len(rounds) + (drafter == "dspark" and not decoder.shape.is_tree)


@pytest.mark.parametrize("sampling", [SamplingParams(), SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize(("drafter", "shape"), CASES)
def test_the_host_waits_once_a_round(zoo, recorded, drafter, shape, sampling):
    decoder = make_decoder(zoo, static(zoo.folder("llama")), drafter, shape)
    reference = decoder.rejection_sampler.verifier

    def on_the_device(inputs):
        # The reference walks the tree on the host, where the fused kernel does not.
        with torch._C.DisableTorchFunction():
            return reference(inputs)

    decoder.rejection_sampler.verifier, prompt, counts = on_the_device, zoo.rows("llama")[0].prompt_ids, []
    for length in (1, 16):
        with HostReads() as reads:
            rounds = decoder.decode(prompt, length, sampling, seed=0).rounds
        counts.append(reads.calls)
    assert counts[1] - counts[0] == {"tolist": expected_waits(drafter, decoder, rounds)}


@pytest.mark.gpu
@pytest.mark.parametrize("sampling", [SamplingParams(), SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize(("drafter", "shape"), CASES)
def test_cuda_graphs_are_exact_and_sync_once_a_round(zoo, drafter, shape, sampling):
    targets = (tiny.load(zoo.folder("llama"), "cuda", layers=layers) for layers in ("compiled", "stock"))
    graphed, eager = (make_decoder(zoo, target, drafter, shape) for target in targets)
    prompt, counts = zoo.rows("llama")[0].prompt_ids, []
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
