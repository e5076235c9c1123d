"""Compares the native CPU layer with the transformers layer that it replaces."""

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from specalign import UserError
from specalign.decoding.draft import Draft
from specalign.decoding.shapes import DraftShape
from specalign.drafters.methods.eagle.model import Eagle3
from specalign.drafters.methods.eagle.proposer import EagleProposer
from specalign.drafters.stored import StoredDrafter
from specalign.kernels.attention_inputs import StepLayout
from specalign.kernels.layer import NativePass
from specalign.kernels.native import load_native
from specalign.target import native_layers
from specalign.target.cache import SlotCache
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.runner import ModelRunner
from specalign.target.step import Slots, chain_step, tree_step

pytestmark = tiny.needs_x86

# Each case is a model family, and the changes to its tiny config.
ARCHITECTURES = {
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
    previous = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(previous)


def logits_in_chunks(target, cache, input_ids, chunk_sizes):
    """Runs `input_ids` [batch, tokens] through an empty cache, in one step for each chunk."""
    batch_size = len(input_ids)
    slots = Slots(torch.arange(batch_size))
    lengths = torch.zeros(batch_size, dtype=torch.long)

    logits = []
    for chunk in input_ids.split(chunk_sizes, dim=1):
        step = chain_step(slots, lengths, chunk.shape[1])
        logits.append(target.forward_step(chunk, cache, step).logits)
        lengths = lengths + chunk.shape[1]
    return torch.cat(logits, dim=1)


@torch.no_grad()
@pytest.mark.parametrize("instructions", tiny.RUNNABLE)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_equal_those_of_transformers(tmp_path, monkeypatch, architecture, instructions):
    monkeypatch.setattr("specalign.kernels.linear.load_native", lambda: load_native(instructions))
    family, config_changes = ARCHITECTURES[architecture]
    folder = tiny.make_model(tmp_path, family, initializer_range=0.1, **config_changes)
    target = tiny.load(folder, layers="native")

    input_ids = torch.randint(tiny.NUM_TOKENS, (3, 90), generator=torch.Generator().manual_seed(0))
    reference = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float64)
    expected = reference(input_ids).logits.float()

    cache = SlotCache(target.device, num_slots=3, capacity=90)
    in_chunks = logits_in_chunks(target, cache, input_ids, chunk_sizes=[5, 1, 4, 79, 1])
    in_one_pass = target(input_ids).logits

    torch.testing.assert_close(in_one_pass, expected, atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(in_chunks, expected, atol=2e-4, rtol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3"])
def test_a_token_has_the_same_bits_alone_in_a_chain_and_in_a_tree(zoo, family):
    target = zoo.target(family)
    assert target.is_batch_invariant
    token_ids = torch.arange(30, 60)
    in_chain = target(token_ids[None]).logits[0]

    cache = SlotCache(target.device, num_slots=1, capacity=33)
    one_at_a_time = logits_in_chunks(target, cache, token_ids[None, :27], chunk_sizes=1)[0]
    assert torch.equal(one_at_a_time, in_chain[:27])

    # Nodes 0, 3 and 5 are the branch that holds the chain's last three tokens.
    tree = Draft.tree(torch.tensor([[57, 9, 8, 58, 7, 59]]), torch.tensor([[-1, 0, 1, 0, 3, 3]]), max_depth=2)
    step = tree_step(Slots(torch.tensor([0])), torch.tensor([27]), tree.tree_mask)
    in_tree = target.forward_step(tree.tokens, cache, step).logits[0, [0, 3, 5]]
    assert torch.equal(in_tree, in_chain[27:])


def test_neither_the_batch_nor_the_threads_change_a_bit(zoo, request):
    target = zoo.target("qwen2")
    prompts = [[5, 6, 7, *prompt] for prompt in tiny.random_prompts(5)]
    aux_layer_ids = [1, FINAL_LAYER_ID]
    alone = [tiny.answer_batch(target, [prompt], 6, aux_layer_ids=aux_layer_ids)[0].hidden_states for prompt in prompts]

    request.getfixturevalue("two_threads")
    batched = tiny.answer_batch(target, prompts, 6, aux_layer_ids=aux_layer_ids, batch_size=3)
    torch.testing.assert_close([answer.hidden_states for answer in batched], alone, atol=0, rtol=0)


def test_unsupported_layers_stay_stock_and_the_reason_is_given(zoo, tmp_path, caplog):
    StoredDrafter.open(zoo.draft("gpt2")).load(zoo.target("llama"))
    assert "gpt2-draft: stock (native layers cover" in caplog.text
    assert "cover llama, mistral" in zoo.target("gemma2").layer_path.reason
    assert "SiLU" in tiny.load(tiny.make_model(tmp_path, hidden_act="gelu")).layer_path.reason
    assert "native linear" in tiny.load(zoo.folder("llama"), linear="onednn").layer_path.reason

    with pytest.raises(UserError, match="layer_kernel=native cannot run"):
        tiny.load(zoo.folder("gpt2"), layers="native")


@torch.no_grad()
def test_a_changed_layer_fails_the_trial_and_is_restored(zoo):
    unchanged = zoo.target("llama")
    model = AutoModelForCausalLM.from_pretrained(zoo.folder("llama"))
    model.model.layers[2].self_attn.scaling = 1.0
    input_ids = torch.arange(9)[None]
    expected = model(input_ids).logits

    target = ModelRunner.for_inference(model, unchanged.source, unchanged.placement)
    assert str(target.layer_path) == "stock (native layers disagree with the model's own)"
    torch.testing.assert_close(target(input_ids).logits, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    "wrong_inputs",
    [
        {"x": torch.ones(1, 2, 63)},
        {"x": torch.ones(1, 2, 64).double()},
        {"cos": torch.ones(1, 1, 32), "sin": torch.ones(1, 1, 32)},
        {"cos": torch.ones(1, 2, 16), "sin": torch.ones(1, 2, 16)},
        {"tree_mask": torch.ones(1, 1, 2).bool()},
        {"tree_mask": torch.ones(1, 2, 1).bool()},
        {"tree_mask": torch.ones(1, 2, 4).bool()},
        {"tree_mask": torch.ones(1, 2, 2).half()},
        {"keys": torch.ones(1, 2, 32, 4).mT},
        {"values": torch.ones(1, 2, 3, 32)},
        {"lengths": torch.tensor([3])},
        {"lengths": torch.tensor([-1])},
        {"lengths": torch.tensor([1]).int()},
        {"slots": torch.tensor([1])},
        {"slots": torch.tensor([-1])},
    ],
)
def test_the_kernel_refuses_what_it_cannot_read(zoo, wrong_inputs):
    fused = native_layers._build_fused_layer(zoo.target("llama").layers[0])
    inputs = {
        "x": torch.ones(1, 2, 64),
        "cos": torch.ones(1, 2, 32),
        "sin": torch.ones(1, 2, 32),
        "tree_mask": None,
        "keys": torch.ones(1, 2, 4, 32),
        "values": torch.ones(1, 2, 4, 32),
        "slots": torch.tensor([0]),
        "lengths": torch.tensor([1]),
    }

    def run(x, cos, sin, tree_mask, keys, values, slots, lengths):
        layout = StepLayout(slots=slots, lengths=lengths, positions=torch.tensor([[1, 2]]), tree_mask=tree_mask)
        return fused(x, NativePass(layout, cos, sin, num_slots=1, capacity=4), keys, values, window=None)

    assert run(**inputs).isfinite().all()

    with pytest.raises(TypeError):
        run(**inputs | wrong_inputs)


@pytest.mark.parametrize(
    "config_changes",
    [{}, {"norm_output": True}, {"model_type": "qwen3"}, {"sliding_window": 5, "layer_types": ["sliding_attention"]}],
)
def test_eagles_native_layer_gives_the_logits_of_its_stock_layer(zoo, config_changes):
    target = zoo.target("llama")
    token_ids = zoo.rows("llama")[0].input_ids
    config = StoredDrafter.open(zoo.trained("llama", "eagle3")[1]).config | config_changes

    torch.manual_seed(0)
    module = Eagle3(config, target.head)
    for weight in module.requires_grad_(False).parameters():
        if weight.ndim == 1:
            weight.normal_(mean=1.0, std=0.3)
        else:
            weight.normal_(mean=0.0, std=0.1)
    target.placement.linear.pack(module)

    native = EagleProposer(module, target)
    stock = EagleProposer(module, target)
    assert native._native
    stock._native = None

    logits = []
    module.lm_head.register_forward_hook(lambda _, __, output: logits.append(output))

    for proposer in (native, stock):
        known = tiny.along(proposer, target, token_ids, anchor=9, shape=DraftShape.parse("tree:7x3"))
        for anchor, shape in ((9, "tree:7x3"), (12, "chain:3"), (14, "tree:5x2")):
            tiny.move_anchor(known, token_ids, anchor)
            known.draft(known.sequences, DraftShape.parse(shape))

    assert len(logits) == 2 * (3 + 3 + 2)  # one for each level of each draft
    native_logits = logits[: len(logits) // 2]
    stock_logits = logits[len(logits) // 2 :]
    torch.testing.assert_close(native_logits, stock_logits, atol=1e-4, rtol=1e-4)


def test_eagle_1_keeps_its_stock_layer_and_logs_why(zoo, caplog):
    StoredDrafter.open(zoo.trained("llama", "eagle1")[1]).load(zoo.target("llama"))
    assert "EAGLE's layer: stock (the native one covers EAGLE-3" in caplog.text
