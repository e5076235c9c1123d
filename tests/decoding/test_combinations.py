"""Tests seeded combinations of drafters, shapes, verification rules, costs, batches and requests."""

import random
from dataclasses import replace
from functools import cache
from itertools import zip_longest

import pytest
import tiny
import torch
from test_decoder import CHAIN_ONLY_FAMILIES, OTHER_FAMILIES
from transformers import AutoModelForCausalLM

from specalign import SpeculativeDecoder, UserError
from specalign.decoding.lookup import LookupProposer
from specalign.decoding.loop import Decoder
from specalign.decoding.policies.cost_model import CostModel, DraftCost, TargetCost
from specalign.decoding.request import Request
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import AUTO, DraftShape
from specalign.drafters.first_layers import FirstLayersProposer
from specalign.drafters.stored import StoredDrafter

DRAFTERS = ["distill", "medusa", "eagle3", "eagle1", "dspark", "lookup", "layers"]


@cache
def target_of(zoo, family, layers):
    """With stock layers, the decoder takes a GPU's steps: it decides before a round, and reads once after it."""
    return zoo.target(family) if layers == "auto" else tiny.load(zoo.folder(family), layers=layers)


@cache
def proposer(zoo, family, name, layers="auto"):
    target = target_of(zoo, family, layers)
    if name in tiny.DRAFTERS:
        return StoredDrafter.open(zoo.trained(family, name)[1]).load(target)
    return LookupProposer() if name == "lookup" else FirstLayersProposer(target, 3)


def random_costs(rng, num_drafters):
    target_cost = TargetCost([1, 2, 4, 8, 64], sorted(1 + 2 * rng.random() ** 4 for _ in range(5)), 1e-4, 1e-5)
    level_seconds = [rng.choice([0.001, 0.05, 0.3]) for _ in range(num_drafters)]
    return CostModel(
        target_cost,
        [
            DraftCost(first_level_seconds=seconds, next_level_seconds=seconds, catch_up_seconds=0.001)
            for seconds in level_seconds
        ],
    )


@pytest.mark.sample(28)
@pytest.mark.parametrize("seed", range(84))
def test_any_mix_is_exact(zoo, seed):
    rng = random.Random(seed)
    family = rng.choice(["llama", "gemma2"])
    names = [DRAFTERS[seed % len(DRAFTERS)]]
    shape = DraftShape.parse(rng.choice(["auto", "auto", "auto+lookup", 3, "chain:5@0.4", "tree:7x3"]))
    if shape.is_adaptive:
        names += rng.sample([name for name in DRAFTERS if name not in names], rng.randint(0, 2))
    layers = rng.choice(["auto", "stock"])
    proposers = [proposer(zoo, family, name, layers) for name in names]
    if shape.is_tree and not proposers[0].drafts_trees:
        shape = DraftShape.chain(2)
    costs = random_costs(rng, sum(name != "lookup" for name in names))
    decoder = Decoder(
        target_of(zoo, family, layers), proposers, shape, rule=rng.choice(["block", "token"]), costs=costs
    )
    prompts = [example.prompt_ids for example in zoo.rows(family)] + [[7], [3, 4, 5] * 9]
    greedy = SamplingParams(repetition_penalty=rng.choice([1.0, 1.0, 1.3]))
    sampled = replace(greedy, temperature=0.8, top_k=rng.choice([None, 20]))
    requests = []
    for prompt, sampling in zip(rng.choices(prompts, k=8), [greedy] * 4 + [sampled] * 4, strict=True):
        max_new_tokens = rng.randint(1, 16)
        stop_ids = rng.sample(range(tiny.NUM_TOKENS), 4)
        requests.append(Request(prompt, max_new_tokens, sampling, stop_ids, seed=len(requests)))
    batch_size = rng.randint(1, 3)
    verification_budget = rng.choice([None, batch_size + rng.randint(0, 9)]) if shape.is_adaptive else None

    for request, output in zip(requests, decoder.decode_all(requests, batch_size, verification_budget), strict=True):
        assert sum(round_.emitted for round_ in output.rounds) == len(output.token_ids) - 1
        if request.sampling.is_greedy:
            options = {"eos_token_id": request.stop_ids, "repetition_penalty": request.sampling.repetition_penalty}
            expected = tiny.reference_answer(zoo.reference(family), request.prompt, request.max_new_tokens, **options)
            assert output.token_ids == expected
        if not shape.is_adaptive:
            (alone,) = decoder.decode_all([request])
            assert (output.token_ids, output.rounds) == (alone.token_ids, alone.rounds)


@pytest.mark.parametrize("name", ["distill", "eagle3", "dspark", "medusa", "layers"])
def test_a_drafter_that_skipped_rounds_drafts_as_if_it_had_not(zoo, name):
    """A stale cache would cost only speed, and so pass every test of the output."""
    target = zoo.target("llama")
    drafter = proposer(zoo, "llama", name)
    decoder = Decoder(target, [drafter, proposer(zoo, "llama", "eagle1"), LookupProposer()], AUTO, costs=tiny.COSTS)
    first_drafted_tokens = {}
    runner = decoder.policy.drafters[0]
    prepare = runner.prepare
    draft = runner.draft
    texts = []

    def record_texts(batch, *args, **kwargs):
        texts[:] = [tuple(sequence.token_ids) for sequence in batch.sequences]
        return prepare(batch, *args, **kwargs)

    def record_first_tokens(call, *args, **kwargs):
        result = draft(call, *args, **kwargs)
        for text, token, max_depth in zip(texts, result.tokens[:, 1].tolist(), call.max_depths.tolist(), strict=True):
            if max_depth:
                first_drafted_tokens[text] = token
        return result

    runner.prepare = record_texts
    runner.draft = record_first_tokens
    requests = [Request(example.prompt_ids, 70, SamplingParams()) for example in zoo.rows("llama")[:2]]
    outputs = decoder.decode_all(requests, 2)
    assert len(first_drafted_tokens) > 6
    assert any(output.rounds_by_drafter[0] < len(output.rounds) for output in outputs)

    fresh = Decoder(target, drafter, DraftShape.chain(1))
    drafts = []
    verify = fresh.rejection_sampler.verifier
    fresh.rejection_sampler.verifier = lambda inputs: drafts.append(inputs.tokens) or verify(inputs)
    for token_ids, token in first_drafted_tokens.items():
        drafts.clear()
        fresh.decode(list(token_ids[:-1]), 3, SamplingParams())
        # The prefill's draft is the root alone.
        assert drafts[1].tolist() == [[token_ids[-1], token]]


def test_a_batch_takes_one_pass_a_round(zoo):
    target = zoo.target("llama")
    drafter = proposer(zoo, "llama", "distill")
    pass_sizes = {"target": [], "draft": []}
    requests = [Request(example.prompt_ids, 20, SamplingParams()) for example in zoo.rows("llama")]
    hooks = [
        model.model.get_input_embeddings().register_forward_pre_hook(lambda _, a, seen=seen: seen.append(a[0].numel()))
        for model, seen in zip((target, drafter.draft), pass_sizes.values(), strict=True)
    ]
    outputs = Decoder(target, drafter, DraftShape.chain(3)).decode_all(requests, 4)
    for hook in hooks:
        hook.remove()
    num_rounds = max(len(output.rounds) for output in outputs)
    num_prefills = len({len(request.prompt) for request in requests})
    assert len(pass_sizes["target"]) == num_prefills + num_rounds
    assert len(pass_sizes["draft"]) <= 4 + 3 * num_rounds
    # Every sequence of a round is padded to the deepest draft, and one that has finished takes no more room.
    rounds = zip_longest(*(output.rounds for output in outputs))
    depths_by_round = [[round_.offered for round_ in by_sequence if round_] for by_sequence in rounds]
    assert pass_sizes["target"][num_prefills:] == [len(depths) * (max(depths) + 1) for depths in depths_by_round]
    assert len({tuple(output.rounds) for output in outputs}) > 1


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "gpt_oss", "llama4_text", "opt", "bloom"])
def test_the_first_layers_draft_in_the_targets_kv_cache(zoo, tmp_path, family, caplog):
    others = OTHER_FAMILIES | CHAIN_ONLY_FAMILIES
    folder = tiny.make_model(tmp_path, family, **others[family]) if family in others else zoo.folder(family)
    decoder = SpeculativeDecoder.from_pretrained(folder, "layers:3", 2, device="cpu")
    reference = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    prompts = tiny.random_prompts(2)
    batch = decoder.generate_batch(prompts, 24)
    alone = decoder.generate(prompts[0], 24)
    assert [result.token_ids for result in batch] == [
        tiny.reference_answer(reference, prompt, 24) for prompt in prompts
    ]
    assert (alone.token_ids, alone.acceptance_rate) == (batch[0].token_ids, batch[0].acceptance_rate)
    assert ("one prompt at a time" in caplog.text) == (family == "bloom")


def test_the_first_layers_equal_a_model_cut_to_them_and_copy_nothing(zoo):
    target = zoo.target("llama")
    shared = proposer(zoo, "llama", "layers")
    truncated_model = AutoModelForCausalLM.from_pretrained(zoo.folder("llama"), num_hidden_layers=3)
    pass_sizes = []
    prompt = zoo.rows("llama")[0].prompt_ids
    with target.head.embedding.register_forward_pre_hook(lambda _, args: pass_sizes.append(args[0].shape[1])):
        output = Decoder(target, shared, DraftShape.chain(1)).decode(prompt, 40, SamplingParams())
    token_ids = prompt + output.token_ids
    position = len(prompt)
    predictions = truncated_model(torch.tensor([token_ids])).logits[0].argmax(-1).tolist()
    for round_ in output.rounds[:-1]:
        assert round_.accepted == (predictions[position] == token_ids[position + 1])
        position += round_.emitted
    assert {round_.accepted for round_ in output.rounds} == {0, 1}
    assert sum(width > 2 for width in pass_sizes) == 1
    assert all(draft_layer is layer for draft_layer, layer in zip(shared.draft.layers, target.layers, strict=False))
    assert shared.draft.cache is target.cache


@pytest.mark.parametrize("shape", ["tree:7x3", "auto", "auto+lookup"])
@pytest.mark.parametrize("layers", ["auto", "stock"])
def test_drafts_that_are_not_sampled_give_the_seeded_tokens_of_plain_decoding(zoo, layers, shape):
    target = target_of(zoo, "llama", layers)
    requests = [
        Request(example.prompt_ids, 24, SamplingParams(0.7), seed=example.row_id) for example in zoo.rows("llama")
    ]
    decoder = Decoder(target, proposer(zoo, "llama", "medusa", layers), DraftShape.parse(shape), costs=tiny.COSTS)

    outputs = decoder.decode_all(requests, batch_size=3)

    assert [output.token_ids for output in outputs] == [
        plain.token_ids for plain in Decoder(target).decode_all(requests)
    ]
    assert any(round_.accepted for output in outputs for round_ in output.rounds)


def test_a_target_that_takes_no_tree_gets_adaptive_chains(zoo, tmp_path):
    target = tiny.load(tiny.make_model(tmp_path, "bloom"))
    prompt = [3, 4, 5, 3, 4, 6] * 3
    proposers = [FirstLayersProposer(target, 3), LookupProposer()]
    output = Decoder(target, proposers, AUTO, costs=tiny.COSTS).decode(prompt, 40, SamplingParams())
    assert output.token_ids == Decoder(target).decode(prompt, 40, SamplingParams()).token_ids
    assert len(output.rounds) < 39


def test_the_public_batch_equals_single_answers_and_names_its_drafters(zoo):
    eagle = zoo.trained("llama", "eagle3")[1]
    prompts = ["Hi", [5, 6, 7], zoo.rows("llama")[0].prompt_ids]
    fixed = SpeculativeDecoder.from_pretrained(zoo.folder("llama"), eagle, 3, device="cpu")
    batch = fixed.generate_batch(prompts, 16, 1.0, seed=4, batch_size=2)
    assert [result.token_ids for result in batch] == [
        fixed.generate(prompt, 16, 1.0, seed=4 + i).token_ids for i, prompt in enumerate(prompts)
    ]
    adaptive = SpeculativeDecoder.from_pretrained(zoo.folder("llama"), ["lookup", eagle, "layers:2"], device="cpu")
    results = adaptive.generate_batch(prompts, 16, verification_budget=8)
    assert [result.token_ids for result in results] == [fixed.generate(prompt, 16).token_ids for prompt in prompts]
    assert adaptive.draft_shape == "auto+lookup"
    assert list(results[0].rounds_by_drafter) == [str(eagle), "layers:2"]
    assert adaptive.generate_batch([]) == []
    for decoder, arguments, message in [
        (adaptive, {"prompts": "Hi"}, "list of prompts"),
        (adaptive, {"batch_size": 0}, "batch_size"),
        (adaptive, {"verification_budget": 2}, "3 or more"),
        (fixed, {"verification_budget": 9}, "draft_shape unset"),
    ]:
        with pytest.raises(UserError, match=message):
            decoder.generate_batch(**{"prompts": prompts} | arguments)


def test_typical_acceptance_takes_more_and_is_labelled_lossy(zoo, caplog):
    models = (zoo.folder("llama"), zoo.trained("llama", "medusa")[1], "tree:10x3")
    prompt = zoo.rows("llama")[0].prompt_ids
    exact = SpeculativeDecoder.from_pretrained(*models, device="cpu")
    assert "LOSSY" not in caplog.text
    lossy = SpeculativeDecoder.from_pretrained(*models, verification="typical", device="cpu")
    assert "LOSSY" in caplog.text
    assert "LOSSY" in lossy.kernel_path["verify"]
    lossy_results = lossy.generate_batch([prompt] * 8, 16, 1.0, seed=0)
    exact_results = exact.generate_batch([prompt] * 8, 16, 1.0, seed=0)
    assert sum(result.accepted_length for result in lossy_results) > sum(
        result.accepted_length for result in exact_results
    )
    assert all(result.is_lossy for result in lossy_results)
    assert not any(result.is_lossy for result in exact_results)
    greedy = lossy.generate(prompt, 16)
    assert greedy.token_ids == exact.generate(prompt, 16).token_ids
    assert not greedy.is_lossy
