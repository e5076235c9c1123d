"""The fused CPU layer, against the transformers layer that it stands in for."""

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from specalign import UserError
from specalign.decoding.draft import Draft
from specalign.decoding.sampling import Sampler, SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.methods.eagle.model import Eagle3
from specalign.drafters.methods.eagle.proposer import EagleProposer
from specalign.drafters.stored import StoredDrafter
from specalign.kernels.native import load_native
from specalign.target import native_layers
from specalign.target.cache import KVCache
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.runner import ModelRunner

pytestmark = tiny.needs_x86

SHAPES = {
    "odd": ("llama", {"hidden_size": 42, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 6}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 37, "head_dim": 64}),
    "wide heads": ("qwen3", {"head_dim": 128, "num_key_value_heads": 4}),
    "wider heads": ("qwen2", {"head_dim": 146}),
    "windowed": ("mistral", {}),
    "mixed windows": ("qwen2", {"use_sliding_window": True, **tiny.WINDOWED}),
    "scaled rope": ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}}),
}


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@torch.no_grad()
@pytest.mark.parametrize("instructions", tiny.RUNNABLE)
@pytest.mark.parametrize("shape", SHAPES)
def test_logits_equal_the_models_own(tmp_path, monkeypatch, shape, instructions):
    monkeypatch.setattr("specalign.kernels.linear.load_native", lambda: load_native(instructions))
    family, sizes = SHAPES[shape]
    target = tiny.load(tiny.make_model(tmp_path, family, **{"initializer_range": 0.1} | sizes), layers="native")
    ids, cache = torch.randint(tiny.NUM_TOKENS, (3, 90), generator=torch.Generator().manual_seed(0)), KVCache()
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float64)(ids).logits.float()
    in_parts = torch.cat([target(part, cache).logits for part in ids.split([5, 1, 4, 79, 1], dim=1)], dim=1)
    torch.testing.assert_close([target(ids).logits, in_parts], [expected] * 2, atol=2e-4, rtol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3"])
def test_a_token_has_the_same_bits_alone_in_a_chain_and_in_a_tree(zoo, family):
    target, ids, cache = zoo.target(family), torch.arange(30, 60), KVCache()
    assert target.is_batch_invariant
    whole = target(ids[None]).logits[0]
    assert torch.equal(torch.cat([target.forward_step(token, cache).logits[0] for token in ids[:27, None]]), whole[:27])
    tree = Draft.tree(torch.tensor([57, 9, 8, 58, 7, 59]), torch.tensor([-1, 0, 1, 0, 3, 3]), 2)
    assert torch.equal(target.forward_step(tree.tokens, cache, tree.tree_mask).logits[0, [0, 3, 5]], whole[27:])


def test_neither_the_batch_nor_the_threads_change_a_bit(zoo, request):
    target, prompts = zoo.target("qwen2"), [[5, 6, 7, *prompt] for prompt in tiny.random_prompts(5)]
    alone = [
        tiny.answer_batch(target, [prompt], 6, aux_layer_ids=[1, FINAL_LAYER_ID])[0].hidden_states for prompt in prompts
    ]
    request.getfixturevalue("two_threads")
    together = tiny.answer_batch(target, prompts, 6, aux_layer_ids=[1, FINAL_LAYER_ID], batch_size=3)
    torch.testing.assert_close([answer.hidden_states for answer in together], alone, atol=0, rtol=0)


def test_other_layers_are_left_alone_with_the_reason(zoo, tmp_path, caplog):
    StoredDrafter.open(zoo.draft("gpt2")).load(zoo.target("llama"))
    assert "gpt2-draft: stock (native layers cover" in caplog.text
    assert "cover llama, mistral" in zoo.target("gemma2").layer_path.reason
    assert "SiLU" in tiny.load(tiny.make_model(tmp_path, hidden_act="gelu")).layer_path.reason
    assert "native linear" in tiny.load(zoo.folder("llama"), linear="onednn").layer_path.reason
    with pytest.raises(UserError, match="layer_kernel=native cannot run"):
        tiny.load(zoo.folder("gpt2"), layers="native")


@torch.no_grad()
def test_a_changed_layer_fails_the_trial_and_is_restored(zoo):
    model, usual, ids = AutoModelForCausalLM.from_pretrained(zoo.folder("llama")), zoo.target("llama"), torch.arange(9)
    model.model.layers[2].self_attn.scaling = 1.0
    expected = model(ids[None]).logits
    target = ModelRunner.for_inference(model, usual.source, usual.placement)
    assert str(target.layer_path) == "stock (native layers disagree with the model's own)"
    torch.testing.assert_close(target(ids[None]).logits, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    "wrong",
    [
        {"x": torch.ones(1, 2, 63)},
        {"x": torch.ones(1, 2, 64).double()},
        {"cos": torch.ones(1, 1, 32), "sin": torch.ones(1, 1, 32)},
        {"mask": torch.ones(1, 1, 2, 2).bool()},
        {"mask": torch.ones(1, 1, 2, 3).half()},
        {"keys": torch.ones(1, 2, 32, 4).mT},
        {"end": 5},
        {"end": 1},
    ],
)
def test_the_kernel_refuses_what_it_cannot_read(zoo, wrong):
    fused = native_layers._fused(zoo.target("llama").layers[0])
    (cos, sin), (keys, values) = torch.ones(2, 1, 2, 32), torch.ones(2, 1, 2, 4, 32)
    inputs = {"x": torch.ones(1, 2, 64), "cos": cos, "sin": sin, "mask": None, "keys": keys, "values": values, "end": 3}
    assert fused(**inputs).isfinite().all()
    with pytest.raises(TypeError):
        fused(**inputs | wrong)


@pytest.mark.parametrize(
    "changes",
    [{}, {"norm_output": True}, {"model_type": "qwen3"}, {"sliding_window": 5, "layer_types": ["sliding_attention"]}],
)
def test_eagles_native_layer_drafts_as_its_own(zoo, changes):
    target, ids = zoo.target("llama"), zoo.rows("llama")[0].input_ids
    config = StoredDrafter.open(zoo.trained("llama", "eagle3")[1]).config | changes
    torch.manual_seed(0)
    module = Eagle3(config, target.head)
    for weight in module.requires_grad_(False).parameters():
        weight.normal_(*(1.0, 0.3) if weight.ndim == 1 else (0.0, 0.1))
    target.placement.linear.pack(module)
    native, stock, logits = EagleProposer(module, target), EagleProposer(module, target), []
    assert native._native
    stock._native = None
    module.lm_head.register_forward_hook(lambda _, __, output: logits.append(output))
    hidden_states = target(torch.tensor([ids]), aux_layer_ids=module.aux_layer_ids).hidden_states
    for proposer in (native, stock):
        sampler = Sampler(SamplingParams(), target.device)
        proposer.start(ids[:9], {layer_id: states[0, :8] for layer_id, states in hidden_states.items()}, sampler)
        for start, end, shape in ((8, 9, "tree:7x3"), (9, 12, "chain:3"), (12, 14, "tree:5x2")):
            fresh = {layer_id: states[0, start:end] for layer_id, states in hidden_states.items()}
            proposer.propose(ids[: end + 1], fresh, DraftShape.parse(shape))
    torch.testing.assert_close(logits[: len(logits) // 2], logits[len(logits) // 2 :], atol=1e-4, rtol=1e-4)


def test_eagle_1_keeps_its_layer_and_says_so(zoo, caplog):
    StoredDrafter.open(zoo.trained("llama", "eagle1")[1]).load(zoo.target("llama"))
    assert "EAGLE's layer: stock (the native one covers EAGLE-3" in caplog.text
