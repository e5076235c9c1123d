"""Tests decoding and hidden states with targets that have linear-attention, Mamba or convolution layers."""

from functools import cache

import architectures
import pytest
import tiny
import torch
from test_decoder import CHAIN, PROMPT, TREE, ScriptedProposer, assert_exact
from test_graphs import GPU_COSTS, load_compiled, refilling_requests

from specalign import UserError
from specalign.data.batches import make_batch
from specalign.data.hidden_state_source import ModelHiddenStates
from specalign.decoding.lookup import LookupProposer
from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.common.draft_model_proposer import DraftModelProposer
from specalign.drafters.first_layers import FirstLayersProposer
from specalign.target import probes
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.recurrent_states import RecurrentStates
from specalign.target.sizes import estimate_cache_sizes
from specalign.target.step_cache import StepCache

HYBRIDS = [
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_next",
    "nemotron_h",
    "falcon_h1",
    "lfm2",
    "mamba2",
    "jamba",
    "granitemoehybrid",
    "kimi_linear",
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda model_type: architectures.make_model(tmp_path_factory.mktemp(model_type), model_type))


def noisy_copy(folder, **placement):
    """Loads the model with slightly changed weights, as a draft model whose tokens are often accepted."""
    draft = tiny.load(folder, linear="stock", **placement)
    weight = draft.head.lm_head.weight
    weight += 0.3 * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return draft


def assert_batch_is_exact(decoder, folder, batch_size=4):
    requests = refilling_requests(SamplingParams(), count=7)
    outputs = decoder.decode_all(requests, batch_size)

    reference = architectures.load_reference(folder)
    for request, output in zip(requests, outputs, strict=True):
        length = request.max_new_tokens
        assert output.token_ids == tiny.reference_answer(reference, request.prompt, length, eos_token_id=None)
    return [round_ for output in outputs for round_ in output.rounds]


@pytest.mark.sample(8)
@pytest.mark.parametrize("model_type", HYBRIDS)
def test_chains_are_exact_alone_and_in_a_refilled_batch(folder_of, model_type):
    folder = folder_of(model_type)
    target = tiny.load(folder)
    assert_exact(target, architectures.load_reference(folder), CHAIN)

    # The draft model is a hybrid too, so both caches roll back.
    rounds = assert_batch_is_exact(Decoder(target, DraftModelProposer(noisy_copy(folder)), DraftShape.chain(3)), folder)
    assert {round_.accepted for round_ in rounds if round_.offered == 3} == {0, 1, 2, 3}
    assert target.avoids_scan == (model_type == "jamba")
    assert (target.attention_path.name == "own") == (model_type == "mamba2"), target.attention_path


def test_the_exactness_test_fails_without_a_rollback(folder_of, monkeypatch):
    target = tiny.load(folder_of("qwen3_next"))
    write = RecurrentStates.write

    def keeps_the_rejected_tokens(self, name, step, states):
        write(self, name, step, states[:, -1:].expand_as(states) if name[0] == "recurrent" else states)

    monkeypatch.setattr(RecurrentStates, "write", keeps_the_rejected_tokens)
    with pytest.raises(AssertionError):
        assert_exact(target, architectures.load_reference(folder_of("qwen3_next")), CHAIN)
    with pytest.raises(UserError, match="cannot roll back"):
        tiny.load(folder_of("qwen3_next"))


def test_a_layer_that_gives_only_its_last_state_is_refused(folder_of, monkeypatch):
    monkeypatch.setattr(StepCache, "get_recurrent_states_to_keep", lambda *_: 0)
    with pytest.raises(UserError, match="do not give their state after each token"):
        tiny.load(folder_of("qwen3_next"))


def test_a_hybrid_that_keeps_its_own_attention_is_exact(folder_of, monkeypatch):
    monkeypatch.setattr(probes, "try_slot_attention", lambda *_: "as this test asks")
    folder = folder_of("qwen3_next")
    assert_batch_is_exact(Decoder(tiny.load(folder), DraftModelProposer(noisy_copy(folder)), CHAIN), folder)


def test_a_prompt_of_several_chunks_is_exact(folder_of, monkeypatch):
    monkeypatch.setattr("specalign.decoding.scheduler._CHUNK_SIZES", {"cpu": 7})
    folder = folder_of("nemotron_h")
    decoder = Decoder(tiny.load(folder), DraftModelProposer(noisy_copy(folder)), DraftShape.chain(2))
    assert_batch_is_exact(decoder, folder)


def test_trees_are_refused_with_the_reason(folder_of):
    with pytest.raises(UserError, match=r"recurrent layers have one state.*Use a chain"):
        Decoder(tiny.load(folder_of("lfm2")), ScriptedProposer([], 1), TREE)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_auto_keeps_to_short_chains_while_it_switches_drafters(folder_of, batch_size):
    folder = folder_of("nemotron_h")
    target = tiny.load(folder)
    proposers = [DraftModelProposer(noisy_copy(folder)), FirstLayersProposer(target, 3), LookupProposer()]
    decoder = Decoder(target, proposers, DraftShape.parse("auto"), costs=tiny.COSTS)

    rounds = assert_batch_is_exact(decoder, folder, batch_size)
    assert 1 < max(round_.offered for round_ in rounds) <= 8


def test_auto_measures_its_own_timings(folder_of):
    folder = folder_of("lfm2")
    assert_batch_is_exact(
        Decoder(tiny.load(folder), DraftModelProposer(noisy_copy(folder)), DraftShape.parse("auto")), folder
    )


@pytest.mark.parametrize("shape", [3, "auto+lookup"])
def test_replayed_graphs_are_exact(folder_of, recorded, shape):
    folder = folder_of("qwen3_5")
    proposer = DraftModelProposer(noisy_copy(folder, layers="compiled"))
    decoder = Decoder(load_compiled(folder), proposer, DraftShape.parse(shape), costs=GPU_COSTS)

    rounds = assert_batch_is_exact(decoder, folder, batch_size=6)
    assert decoder.kernel_path["graphs"] == "on" and recorded["replays"] > recorded["captures"]
    assert any(0 < round_.accepted < round_.offered for round_ in rounds)


@pytest.mark.slow
def test_a_hybrids_attention_layers_compile(folder_of):
    folder = folder_of("qwen3_5")
    decoder = Decoder(load_compiled(folder), LookupProposer(), CHAIN)
    assert decoder.kernel_path["layers"] == "compiled"
    assert_batch_is_exact(decoder, folder)


@pytest.mark.parametrize("model_type", ["qwen3_next", "lfm2"])
def test_packed_examples_share_no_state(folder_of, model_type):
    target = tiny.load(folder_of(model_type))
    examples = tiny.answered(target, [PROMPT * 6, *tiny.random_prompts(5)], length=6)
    source = ModelHiddenStates(target)
    source.require_packing()

    packed = make_batch(examples, [2], source, pack_to=48)
    assert len(packed.rows) < len(examples)
    alone = [make_batch([example], [2], source) for example in packed.examples]
    for layer_id in (2, FINAL_LAYER_ID):
        expected = torch.cat([batch.at_labels(batch.hidden_states[layer_id]) for batch in alone])
        torch.testing.assert_close(packed.at_labels(packed.hidden_states[layer_id]), expected, atol=1e-4, rtol=1e-4)

    # A draft model is trained on the packed rows themselves.
    with pytest.raises(UserError, match=r"train\.packing=false"):
        probes.require_packing(target)


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "falcon_h1", "mamba2", "lfm2"])
def test_the_plan_counts_what_a_sequence_stores(folder_of, model_type):
    target = tiny.load(folder_of(model_type))
    sizes = probes.cache_sizes(target)
    assert sizes.recurrent > 0
    assert estimate_cache_sizes(target.source, torch.float32) == sizes
