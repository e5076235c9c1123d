"""Tests the GPU's decoding path as far as a CPU can, by recording and replaying operations, and then on a GPU."""

import warnings
from dataclasses import replace
from functools import partial

import pytest
import recorder
import tiny
import torch
from test_decoder import CHAIN, OTHER_FAMILIES, PROMPT, TREE, assert_exact
from transformers import AutoModelForCausalLM

from specalign import UserError
from specalign.decoding.batch import bucket
from specalign.decoding.lookup import LookupProposer
from specalign.decoding.loop import Decoder
from specalign.decoding.policies.cost_model import CostModel, DraftCost, TargetCost
from specalign.decoding.request import Request
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.first_layers import FirstLayersProposer
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.timing import benchmark_interleaved
from specalign.kernels.graphs import Graphs

CASES = [
    (None, 3),
    ("lookup", 3),
    ("lookup", "tree:8x5"),
    ("distill", 3),
    ("distill", "chain:4@0.3"),
    ("layers", 2),
    ("medusa", 3),
    ("medusa", "tree:8x3"),
    ("eagle3", 3),
    ("eagle3", "tree:8x3"),
    ("eagle1", 3),
    ("dspark", 3),
    ("dspark", "tree:8x3"),
    ("distill", "auto"),
    ("medusa", "auto"),
    ("eagle3", "auto"),
    ("dspark", "auto+lookup"),
]
# As on a GPU, verifying is cheap enough that the adaptive policy drafts for a batch too.
GPU_COSTS = CostModel(TargetCost([1, 256], [1, 2]), [DraftCost(0.03, 0.03, 0.001)])
SAMPLED = SamplingParams(1.0, top_k=40, top_p=0.9, repetition_penalty=1.1)
# Part of the reason why a family's layers are not compiled. Every other family in OTHER_FAMILIES must be compiled.
REFUSAL_REASONS = {"llama4_text": "chunked attention"}


def load_compiled(folder):
    return tiny.load(folder, linear="stock", layers="compiled")


def make_decoder(zoo, target, drafter, shape):
    proposer = LookupProposer() if drafter == "lookup" else None
    if drafter == "layers":
        proposer = FirstLayersProposer(target, 3)
    if drafter in tiny.DRAFTERS:
        proposer = StoredDrafter.open(zoo.trained("llama", drafter)[1]).load(target)
    return Decoder(target, proposer, DraftShape.parse(shape), costs=GPU_COSTS)


def refilling_requests(sampling, count=9, seed=0):
    """Returns requests that share a prefix, and whose prompts and answers all differ in length."""
    prompts = tiny.random_prompts(count, seed)
    return [
        Request(PROMPT + prompt * 2, 3 + 5 * index % 14, sampling, seed=index) for index, prompt in enumerate(prompts)
    ]


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "adapter"])
def test_replayed_steps_are_exact(zoo, recorded, family):
    target = load_compiled(zoo.folder(family))
    for shape in (CHAIN, TREE):
        assert_exact(target, zoo.reference(family), shape)
    # Each capture is replayed once as a check.
    assert recorded["replays"] > 3 * recorded["captures"]


@pytest.mark.parametrize(("drafter", "shape"), [("eagle3", 3), ("dspark", "tree:8x3"), ("distill", 3), ("layers", 2)])
def test_replayed_drafters_take_the_same_rounds(zoo, recorded, drafter, shape):
    compiled = make_decoder(zoo, load_compiled(zoo.folder("llama")), drafter, shape)
    eager = make_decoder(zoo, zoo.target("llama"), drafter, shape)
    # The long prompt makes the cache grow and move between two requests of the same width.
    for prompt in (zoo.rows("llama")[0].prompt_ids, PROMPT * 30, [5], PROMPT):
        replayed = compiled.decode(prompt, 16, SamplingParams())
        expected = eager.decode(prompt, 16, SamplingParams())
        assert (replayed.token_ids, replayed.rounds) == (expected.token_ids, expected.rounds)
    assert compiled.kernel_path["layers"] == "compiled"
    assert compiled.kernel_path["graphs"] == "on"
    assert recorded["replays"] > 20


@pytest.mark.sample(17)
@pytest.mark.parametrize("sampling", [SamplingParams(), SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize(("drafter", "shape"), CASES)
def test_a_replayed_batch_is_exact_through_refills(zoo, recorded, drafter, shape, sampling):
    compiled = make_decoder(zoo, load_compiled(zoo.folder("llama")), drafter, shape)
    # Other sampling parameters wait until the batch is empty. So they get slots that were used for padding, and that
    # must still have the shared prefix.
    requests = refilling_requests(sampling, count=10) + refilling_requests(replace(sampling, top_k=30), count=8, seed=1)

    outputs = compiled.decode_all(requests, batch_size=8)

    assert compiled.kernel_path["graphs"] == "on"
    assert any(bucket(size) > size for output in outputs for size in output.batch_sizes)
    assert drafter is None or any(round_.offered for output in outputs for round_ in output.rounds)
    eager = make_decoder(zoo, zoo.target("llama"), drafter, shape)
    for request, output in zip(requests, outputs, strict=True):
        if sampling.is_greedy:
            expected = tiny.reference_answer(
                zoo.reference("llama"), request.prompt, len(output.token_ids), eos_token_id=None
            )
            assert output.token_ids == expected
        if not compiled.shape.is_adaptive:
            (alone,) = eager.decode_all([request])
            assert (output.token_ids, output.rounds) == (alone.token_ids, alone.rounds)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("drafter", "shape", "max_graphs"), [(None, 3, 6), ("eagle3", "tree:8x3", 18), ("distill", 3, 12)]
)
def test_growing_contexts_and_refills_capture_a_bounded_number_of_graphs(zoo, recorded, drafter, shape, max_graphs):
    """Each of six batch sizes has a plain round, and a drafted one for each of the drafter's widths of new entries."""
    decoder = make_decoder(zoo, load_compiled(zoo.folder("llama")), drafter, shape)
    num_trial_captures = recorded["captures"]
    prompts = tiny.random_prompts(12)
    requests = [Request(prompt * (1 + index), 70 - 6 * index, SamplingParams()) for index, prompt in enumerate(prompts)]

    for outputs in (decoder.decode_all(requests, batch_size=8), decoder.decode_all(requests[::-1], batch_size=8)):
        assert len({size for output in outputs for size in output.batch_sizes}) > 4
    assert recorded["captures"] - num_trial_captures <= max_graphs
    assert recorded["replays"] > 5 * max_graphs


def test_a_graph_that_replays_wrongly_is_dropped_and_the_run_says_why(zoo, recorded, monkeypatch, caplog):
    target = load_compiled(zoo.folder("llama"))
    decoder = make_decoder(zoo, target, "eagle3", 3)
    replay = recorder.Recorder.replay

    def replay_on_a_damaged_cache(self):
        for name, buffer in target.cache._buffers.items():
            if name == ("values", 0):
                buffer[:, :, len(PROMPT) :] = 9.0
        # The planted fault skips the writes that would repair the damage.
        self.operations = [entry for entry in self.operations if "index_put" not in str(entry[0])]
        replay(self)

    monkeypatch.setattr(recorder.Recorder, "replay", replay_on_a_damaged_cache)
    output = decoder.decode(PROMPT, 12, SamplingParams())

    assert output.token_ids == tiny.reference_answer(zoo.reference("llama"), PROMPT, 12, eos_token_id=None)
    assert decoder.kernel_path["graphs"] == "off (a replayed graph disagreed with the eager step)"
    assert "Graphs are off" in caplog.text


def test_a_drafter_that_reads_the_device_runs_eagerly_and_the_run_says_why(zoo, recorded, caplog):
    decoder = make_decoder(zoo, load_compiled(zoo.folder("llama")), "eagle3", 3)
    lm_head = decoder.policy.proposers[0].module.lm_head
    lm_head.register_forward_hook(lambda _, args, output: output * (1 + 0 * float(output.sum())))

    output = decoder.decode(PROMPT, 12, SamplingParams())

    assert output.token_ids == tiny.reference_answer(zoo.reference("llama"), PROMPT, 12, eos_token_id=None)
    assert "could not be captured" in decoder.kernel_path["graphs"]
    assert "Graphs are off" in caplog.text


def test_a_capture_is_never_timed(zoo, recorded):
    decoder = make_decoder(zoo, load_compiled(zoo.folder("llama")), "eagle3", 3)
    decoder.clock = lambda: Graphs.num_captures
    before = Graphs.num_captures
    (outputs,) = benchmark_interleaved([decoder], [PROMPT, PROMPT * 30], 16, SamplingParams(), (), 0, "")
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
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(1) or graph))
    return graphs


@pytest.mark.sample(2)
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
        Decoder(target).decode(PROMPT * 30, 9, SamplingParams())
        Decoder(target, LookupProposer(), TREE).decode_all(refilling_requests(SAMPLED), batch_size=5)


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


@pytest.mark.gpu
@pytest.mark.parametrize("sampling", [SamplingParams(), SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize(("drafter", "shape"), CASES)
def test_cuda_graphs_are_exact_and_sync_once_a_round(zoo, drafter, shape, sampling):
    graphed = make_decoder(zoo, tiny.load(zoo.folder("llama"), "cuda", layers="compiled"), drafter, shape)
    eager = make_decoder(zoo, tiny.load(zoo.folder("llama"), "cuda", layers="stock"), drafter, shape)
    requests = refilling_requests(sampling)
    replayed = graphed.decode_all(requests, batch_size=5)
    if sampling.is_greedy or not graphed.shape.is_adaptive:
        assert [output.token_ids for output in replayed] == [output.token_ids for output in eager.decode_all(requests)]
    assert (graphed.kernel_path["graphs"], graphed.kernel_path["attention"]) == ("on", "triton")

    def decode_counting_waits(max_new_tokens):
        graphed.policy.reset()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            output = graphed.decode(PROMPT, max_new_tokens, sampling, seed=0)
            torch.cuda.set_sync_debug_mode("default")
        return output, sum("called a synchronizing" in str(warning.message) for warning in caught)

    decode_counting_waits(24)
    num_captures = Graphs.num_captures
    _, prefill_waits = decode_counting_waits(1)
    output, all_waits = decode_counting_waits(24)
    assert all_waits - prefill_waits == len(output.rounds)
    assert Graphs.num_captures == num_captures
