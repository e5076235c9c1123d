"""Tests the decode loop with scripted drafts."""

import random
from dataclasses import replace

import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from specalign import UserError
from specalign.decoding.draft import Draft
from specalign.decoding.draft_tree import Node, draft_from_trees
from specalign.decoding.lookup import LookupProposer
from specalign.decoding.loop import Decoder
from specalign.decoding.proposer import HostProposer
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.kernels.attention import attention_reference
from specalign.target.cache import SlotCache
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.runner import ModelRunner
from specalign.target.step import Slots, chain_step, tree_step

PROMPT = [5, 80, 33, 200, 17, 64]
CHAIN = DraftShape.chain(5)
TREE = DraftShape(4, 12)
OTHER_FAMILIES = {
    "phi3": {"sliding_window": 8},
    "phi": {},
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 16, **tiny.WINDOWED},
    "llama4_text": {"attention_chunk_size": 8, "num_local_experts": 2, "intermediate_size_mlp": 32, "head_dim": 16},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 4,
        **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8),
    },
    "granite": {"logits_scaling": 3.0},
    "cohere": {"logit_scale": 0.25},
    "olmo2": {},
    "starcoder2": {"sliding_window": 8},
    "gpt_neox": {"intermediate_size": 96},
    "gptj": {"rotary_dim": 8},
    "gpt_bigcode": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32, "init_std": 0.2},
    "falcon": {},
}
CHAIN_ONLY_FAMILIES = {
    "bloom": {},
    "mpt": {},
    "falcon": {"alibi": True},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 8},
}


class ScriptedProposer(HostProposer):
    """Knows the target's output, and drafts the right token at each node with probability `accuracy`."""

    drafts_trees = True

    def __init__(self, true_token_ids, accuracy):
        self.true_token_ids = true_token_ids + [0] * 20
        self.accuracy = accuracy
        self.rng = random.Random(0)

    def draft_on_host(self, batch, shape):
        trees = [self.make_tree(sequence.token_ids, shape) for sequence in batch.sequences]
        return draft_from_trees(trees, batch.size, shape.num_nodes, batch.device)

    def make_tree(self, token_ids, shape):
        tree = [Node(token_ids[-1])]
        depths = [0]
        for node in range(shape.num_nodes):
            candidates = [index for index, depth in enumerate(depths) if depth < shape.depth]
            parent = self.rng.choice(candidates[-4:]) if shape.is_tree else node
            right_token = self.true_token_ids[len(token_ids) + depths[parent]]
            token = right_token if self.rng.random() < self.accuracy else self.rng.randrange(tiny.NUM_TOKENS)
            tree.append(Node(token, parent))
            depths.append(depths[parent] + 1)
        return tree


def assert_exact(target, reference, shape):
    expected = tiny.reference_answer(reference, PROMPT, 40, eos_token_id=None)
    output = Decoder(target, ScriptedProposer(PROMPT + expected, 0.65), shape).decode(PROMPT, 40, SamplingParams())
    assert output.token_ids == expected
    assert any(round_.accepted >= 2 for round_ in output.rounds)
    assert any(round_.accepted < round_.offered for round_ in output.rounds)
    # Equal tokens can hide slightly wrong attention, so a branch's logits are compared as well.
    if shape.is_tree:
        assert_branch_logits(target, reference, PROMPT + expected[:12])


@torch.inference_mode()
def assert_branch_logits(target, reference, sequence):
    cache = SlotCache(target.device, num_slots=2, capacity=32)
    slots = Slots(torch.tensor([1]))
    *prefix, a, b, c = sequence
    target.forward_step(torch.tensor([prefix]), cache, chain_step(slots, torch.tensor([0]), len(prefix)))

    draft = Draft.tree(torch.tensor([[a, 9, 8, b, 7, c]]), torch.tensor([[-1, 0, 1, 0, 3, 3]]), 2)
    step = tree_step(slots, torch.tensor([len(prefix)]), draft.tree_mask)
    logits = target.forward_step(draft.tokens, cache, step).logits[0, [0, 3, 5]]
    expected = reference(input_ids=torch.tensor([sequence])).logits[0, -3:]
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [CHAIN, TREE], ids=str)
@pytest.mark.parametrize("family", [*tiny.FAMILIES, "adapter"])
def test_rollback_is_exact(zoo, family, shape):
    assert_exact(zoo.target(family), zoo.reference(family), shape)


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_other_architectures_need_no_special_code(tmp_path, family):
    target = tiny.load(tiny.make_model(tmp_path, family, **OTHER_FAMILIES[family]))
    reference = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_exact(target, reference, CHAIN)
    assert_exact(target, reference, TREE)
    # Older releases of transformers have no attention interface in these two.
    if family not in ("gptj", "falcon"):
        assert (target.attention_path.name == "own") == (family == "llama4_text"), target.attention_path
    with torch.no_grad():
        output = target(torch.tensor([PROMPT]), aux_layer_ids=[1, FINAL_LAYER_ID])
        torch.testing.assert_close(target.head.logits(output.hidden_states[FINAL_LAYER_ID]), output.logits)
    assert output.hidden_states[1].shape == (1, len(PROMPT), 64)


def test_the_language_model_inside_a_multimodal_one(zoo, tmp_path):
    text = AutoConfig.from_pretrained(zoo.folder("gemma3_text")).to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
    vision |= {"image_size": 28, "patch_size": 14}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    config.tie_word_embeddings = False
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    target = tiny.load(tmp_path)
    reference = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_exact(target, reference, CHAIN)
    assert_exact(target, reference, TREE)
    assert target(torch.tensor([PROMPT]), aux_layer_ids=[2]).hidden_states[2].shape == (1, len(PROMPT), 64)


@pytest.mark.parametrize("family", CHAIN_ONLY_FAMILIES)
def test_slot_based_positions_take_chains_and_refuse_trees(tmp_path, family):
    target = tiny.load(tiny.make_model(tmp_path, family, **CHAIN_ONLY_FAMILIES[family]))
    assert_exact(target, AutoModelForCausalLM.from_pretrained(tmp_path), CHAIN)
    with pytest.raises(UserError, match="Use a chain"):
        Decoder(target, ScriptedProposer([], 1), TREE)


@pytest.mark.parametrize("layers", ["auto", "stock"])
def test_a_window_that_the_model_ignores_is_not_applied_and_never_reaches_a_tree(tmp_path, layers):
    target = tiny.load(tiny.make_model(tmp_path, "llama", sliding_window=8), layers=layers)
    # transformers' own cache would apply the window, although the model's forward pass does not.
    reference = AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = tiny.reference_answer(reference, PROMPT, 20, eos_token_id=None, use_cache=False)
    assert Decoder(target).decode(PROMPT, 20, SamplingParams()).token_ids == expected

    with pytest.raises(UserError, match="does not apply"):
        Decoder(target, ScriptedProposer([], 1), TREE)


def test_a_model_that_fails_the_trial_of_slot_attention_keeps_its_own(zoo, monkeypatch):
    def ignores_the_window(queries, keys, values, layout, options):
        return attention_reference(queries, keys, values, layout, replace(options, window=None))

    monkeypatch.setattr("specalign.target.slot_attention.choose_attention", lambda *_: (ignores_the_window, None))
    target = tiny.load(zoo.folder("gemma3_text"))
    assert Decoder(target).kernel_path["attention"] == "own (slot attention disagrees with the model's own)"
    assert_exact(target, zoo.reference("gemma3_text"), TREE)


def test_hidden_recurrent_state_is_caught_on_load(zoo):
    model = AutoModelForCausalLM.from_pretrained(zoo.folder("llama"))
    seen = []

    def leak(_, args, output):
        seen.append(output.mean(1, keepdim=True))
        return output + sum(seen)

    model.model.layers[0].mlp.register_forward_hook(leak)
    with pytest.raises(UserError, match="cannot roll back"):
        ModelRunner.for_inference(model, zoo.target("llama").source, zoo.target("llama").placement)


@pytest.mark.sample(6)
@pytest.mark.parametrize("penalty", [1.0, 1.6])
@pytest.mark.parametrize("accuracy", [0.0, 0.7, 1.0])
@pytest.mark.parametrize("shape", [CHAIN, TREE], ids=str)
def test_useless_and_perfect_drafters_in_fp64(zoo, shape, accuracy, penalty):
    target = tiny.load(zoo.folder("llama"), dtype="float64")
    reference = AutoModelForCausalLM.from_pretrained(zoo.folder("llama"), dtype=torch.float64)
    expected = tiny.reference_answer(reference, PROMPT, 61, eos_token_id=None, repetition_penalty=penalty)
    decoder = Decoder(target, ScriptedProposer(PROMPT + expected, accuracy), shape)
    output = decoder.decode(PROMPT, 61, SamplingParams(repetition_penalty=penalty))
    assert output.token_ids == expected
    if accuracy == 1 and not shape.is_tree:
        assert output.rounds == [(5, 5, 6)] * 10


def test_the_target_runs_on_no_accepted_token_twice(zoo):
    target = zoo.target("llama")
    pass_sizes = []
    sequence = PROMPT + Decoder(target).decode(PROMPT, 30, SamplingParams()).token_ids
    with target.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: pass_sizes.append(args[0].numel())
    ):
        output = Decoder(target, ScriptedProposer(sequence, 0.6), CHAIN).decode(PROMPT, 30, SamplingParams())
    assert pass_sizes == [len(PROMPT)] + [round_.offered + 1 for round_ in output.rounds]


@pytest.mark.parametrize("index", [0, 1, 3, 4])
def test_a_stop_token_inside_an_accepted_block_ends_the_answer(zoo, index):
    target = zoo.target("qwen2")
    answer = Decoder(target).decode(PROMPT, 12, SamplingParams()).token_ids
    assert len(set(answer[:6])) == 6
    decoder = Decoder(target, ScriptedProposer(PROMPT + answer, 1), CHAIN)
    output = decoder.decode(PROMPT, 5, SamplingParams(), stop_ids={answer[5], answer[index]})
    assert (output.token_ids, output.finish_reason) == (answer[: index + 1], "stop")
    assert sum(round_.emitted for round_ in output.rounds) == index


@pytest.mark.parametrize("max_new_tokens", [1, 2, 7, 8])
def test_max_new_tokens_is_met_exactly(zoo, max_new_tokens):
    target = zoo.target("qwen2")
    answer = Decoder(target).decode(PROMPT, 12, SamplingParams()).token_ids
    output = Decoder(target, ScriptedProposer(PROMPT + answer, 1), CHAIN).decode(
        PROMPT, max_new_tokens, SamplingParams()
    )
    assert (output.token_ids, output.finish_reason) == (answer[:max_new_tokens], "length")


def test_an_answer_ends_at_the_context(zoo):
    target = zoo.target("gpt2")
    prompt = (PROMPT * 50)[:250]
    output = Decoder(target, LookupProposer(), CHAIN).decode(prompt, 64, SamplingParams())
    assert output.token_ids == tiny.reference_answer(zoo.reference("gpt2"), prompt, 6, eos_token_id=None)
