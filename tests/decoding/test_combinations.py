"""Seeded mixes of drafters, shapes, rules, costs, batches and requests."""

import random
from dataclasses import replace
from functools import cache

import pytest
import tiny
import torch
from test_decoder import CHAIN_ONLY_FAMILIES, OTHER_FAMILIES
from transformers import AutoModelForCausalLM

from specalign import SpeculativeDecoder, UserError
from specalign.decoding.lookup import LookupProposer
from specalign.decoding.loop import Decoder
from specalign.decoding.policies.cost_model import CostModel, DraftCost, PassCost
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.sequence import Request
from specalign.decoding.shapes import AUTO, DraftShape
from specalign.drafters.first_layers import FirstLayersProposer
from specalign.drafters.stored import StoredDrafter

DRAFTERS = ["distill", "medusa", "eagle3", "eagle1", "dspark", "lookup", "layers"]


@cache
def proposer(zoo, family, name):
    target = zoo.target(family)
    if name in tiny.DRAFTERS:
        return StoredDrafter.open(zoo.trained(family, name)[1]).load(target)
    return LookupProposer(target) if name == "lookup" else FirstLayersProposer(target, 3)


def random_costs(rng, num_drafters):
    passes = PassCost([1, 2, 4, 8, 64], sorted(1 + 2 * rng.random() ** 4 for _ in range(5)), 1e-4, 1e-5)
    return CostModel(passes, [DraftCost(*(rng.choice([0.001, 0.05, 0.3]),) * 2, 0.001) for _ in range(num_drafters)])


@pytest.mark.parametrize("seed", range(56))
def test_any_mix_is_exact(zoo, seed):
    rng = random.Random(seed)
    family, names = rng.choice(["llama", "gemma2"]), [DRAFTERS[seed % len(DRAFTERS)]]
    shape = DraftShape.parse(rng.choice(["auto", "auto", "auto+lookup", 3, "chain:5@0.4", "tree:7x3"]))
    if shape.is_adaptive:
        names += rng.sample([name for name in DRAFTERS if name not in names], rng.randint(0, 2))
    proposers = [proposer(zoo, family, name) for name in names]
    shape = shape if proposers[0].drafts_trees or not shape.is_tree else DraftShape.chain(2)
    costs = random_costs(rng, sum(name != "lookup" for name in names))
    decoder = Decoder(zoo.target(family), proposers, shape, rule=rng.choice(["block", "token"]), costs=costs)
    prompts = [row.prompt_ids for row in zoo.rows(family)] + [[7], [3, 4, 5] * 9]
    jobs = []
    for prompt in rng.sample(prompts, 4):
        sampling = SamplingParams(repetition_penalty=rng.choice([1.0, 1.0, 1.3]))
        sampling = replace(sampling, temperature=0.8, top_k=rng.choice([None, 20])) if len(jobs) % 2 else sampling
        jobs.append(Request(prompt, rng.randint(1, 24), sampling, rng.sample(range(tiny.NUM_TOKENS), 4), len(jobs)))
    batch_size = rng.randint(1, 4)
    budget = rng.choice([None, batch_size + rng.randint(0, 6)]) if shape.is_adaptive else None

    for job, decoded in zip(jobs, decoder.decode_all(jobs, batch_size, budget), strict=True):
        assert sum(round_.emitted for round_ in decoded.rounds) == len(decoded.token_ids) - 1
        if job.sampling.is_greedy:
            options = {"eos_token_id": job.stop_ids, "repetition_penalty": job.sampling.repetition_penalty}
            expected = tiny.reference_answer(zoo.reference(family), job.prompt, job.max_new_tokens, **options)
            assert decoded.token_ids == expected
        if not shape.is_adaptive:
            (alone,) = decoder.decode_all([job])
            assert (decoded.token_ids, decoded.rounds) == (alone.token_ids, alone.rounds)


@pytest.mark.parametrize("name", ["distill", "eagle3", "dspark", "medusa", "layers"])
def test_a_drafter_that_sat_rounds_out_drafts_as_if_it_had_not(zoo, name):
    """A stale cache would cost only speed, and so pass every test of the output."""
    target, drafter = zoo.target("llama"), proposer(zoo, "llama", name)
    rival = LookupProposer(target)
    decoder = Decoder(target, [drafter, proposer(zoo, "llama", "eagle1"), rival], AUTO, costs=tiny.COSTS)
    firsts, propose_all = {}, drafter.propose_all

    def watch(calls):
        drafts = propose_all(calls)
        firsts.update({tuple(call.sequence): int(draft.tokens[1]) for call, draft in zip(calls, drafts, strict=True)})
        return drafts

    drafter.propose_all = watch
    try:
        answers = decoder.decode_all(
            [Request(row.prompt_ids, 70, SamplingParams()) for row in zoo.rows("llama")[:2]], 2
        )
    finally:
        del drafter.propose_all
    assert len(firsts) > 6 and any(answer.rounds_by_drafter[0] < len(answer.rounds) for answer in answers)
    fresh = Decoder(target, drafter, DraftShape.chain(1))
    for text, token in firsts.items():
        with torch.inference_mode():
            rows = fresh.run([Request(list(text[:-1]), 9, SamplingParams())])
            assert int(fresh.policy.draft([next(rows)])[0].tokens[1]) == token
            rows.close()


def test_a_batch_takes_one_pass_a_round_and_no_padding(zoo):
    target, drafter, widths = zoo.target("llama"), proposer(zoo, "llama", "distill"), {"target": [], "draft": []}
    jobs = [Request(row.prompt_ids, 20, SamplingParams()) for row in zoo.rows("llama")]
    hooks = [
        model.model.get_input_embeddings().register_forward_pre_hook(lambda _, a, seen=seen: seen.append(a[0].numel()))
        for model, seen in zip((target, drafter.draft), widths.values(), strict=True)
    ]
    answers = Decoder(target, drafter, DraftShape.chain(3)).decode_all(jobs, 4)
    for hook in hooks:
        hook.remove()
    num_rounds = max(len(answer.rounds) for answer in answers)
    assert len(widths["target"]) == 4 + num_rounds and len(widths["draft"]) <= 4 + 3 * num_rounds
    assert sum(widths["target"][4:]) == sum(round_.offered + 1 for answer in answers for round_ in answer.rounds)
    assert len({tuple(answer.rounds) for answer in answers}) > 1


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "gpt_oss", "llama4_text", "opt", "bloom"])
def test_the_first_layers_draft_in_the_targets_own_cache(zoo, tmp_path, family, caplog):
    others = OTHER_FAMILIES | CHAIN_ONLY_FAMILIES
    folder = tiny.make_model(tmp_path, family, **others[family]) if family in others else zoo.folder(family)
    decoder = SpeculativeDecoder.from_pretrained(folder, "layers:3", 2, device="cpu")
    reference, prompts = (
        AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"),
        tiny.random_prompts(2),
    )
    batch, alone = decoder.generate_batch(prompts, 24), decoder.generate(prompts[0], 24)
    assert [result.token_ids for result in batch] == [tiny.reference_answer(reference, p, 24) for p in prompts]
    assert (alone.token_ids, alone.acceptance_rate) == (batch[0].token_ids, batch[0].acceptance_rate)
    assert ("one prompt at a time" in caplog.text) == (family == "bloom")


def test_the_first_layers_equal_a_model_cut_to_them_and_copy_nothing(zoo):
    target, shared = zoo.target("llama"), proposer(zoo, "llama", "layers")
    cut, widths = AutoModelForCausalLM.from_pretrained(zoo.folder("llama"), num_hidden_layers=3), []
    prompt = zoo.rows("llama")[0].prompt_ids
    with target.layers[0].register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1])):
        decoded = Decoder(target, shared, DraftShape.chain(1)).decode(prompt, 40, SamplingParams())
    text, place = prompt + decoded.token_ids, len(prompt)
    guesses = cut(torch.tensor([text])).logits[0].argmax(-1).tolist()
    for round_ in decoded.rounds[:-1]:
        assert round_.accepted == (guesses[place] == text[place + 1])
        place += round_.emitted
    assert {round_.accepted for round_ in decoded.rounds} == {0, 1} and sum(width > 2 for width in widths) == 1
    assert all(ours is theirs for ours, theirs in zip(shared.draft.layers, target.layers, strict=False))
    assert shared.draft.request_cache is target.request_cache


def test_a_target_that_takes_no_tree_is_scheduled_in_chains(zoo, tmp_path):
    target, prompt = tiny.load(tiny.make_model(tmp_path, "bloom")), [3, 4, 5, 3, 4, 6] * 3
    proposers = [FirstLayersProposer(target, 3), LookupProposer(target)]
    decoded = Decoder(target, proposers, AUTO, costs=tiny.COSTS).decode(prompt, 40, SamplingParams())
    assert (
        decoded.token_ids == Decoder(target).decode(prompt, 40, SamplingParams()).token_ids and len(decoded.rounds) < 39
    )


def test_the_public_batch_equals_single_answers_and_names_its_drafters(zoo):
    eagle, prompts = zoo.trained("llama", "eagle3")[1], ["Hi", [5, 6, 7], zoo.rows("llama")[0].prompt_ids]
    fixed = SpeculativeDecoder.from_pretrained(zoo.folder("llama"), eagle, 3, device="cpu")
    batch = fixed.generate_batch(prompts, 16, 1.0, seed=4, batch_size=2)
    assert [r.token_ids for r in batch] == [
        fixed.generate(p, 16, 1.0, seed=4 + i).token_ids for i, p in enumerate(prompts)
    ]
    drafter_set = SpeculativeDecoder.from_pretrained(zoo.folder("llama"), ["lookup", eagle, "layers:2"], device="cpu")
    results = drafter_set.generate_batch(prompts, 16, verification_budget=8)
    assert [result.token_ids for result in results] == [fixed.generate(prompt, 16).token_ids for prompt in prompts]
    assert drafter_set.draft_shape == "auto+lookup" and list(results[0].rounds_by_drafter) == [str(eagle), "layers:2"]
    assert drafter_set.generate_batch([]) == []
    for decoder, arguments, message in [
        (drafter_set, {"prompts": "Hi"}, "list of prompts"),
        (drafter_set, {"batch_size": 0}, "batch_size"),
        (drafter_set, {"verification_budget": 2}, "3 or more"),
        (fixed, {"verification_budget": 9}, "draft_shape unset"),
    ]:
        with pytest.raises(UserError, match=message):
            decoder.generate_batch(**{"prompts": prompts} | arguments)


def test_typical_acceptance_takes_more_and_is_labelled_lossy(zoo, caplog):
    models, prompt = (
        (zoo.folder("llama"), zoo.trained("llama", "medusa")[1], "tree:10x3"),
        zoo.rows("llama")[0].prompt_ids,
    )
    exact = SpeculativeDecoder.from_pretrained(*models, device="cpu")
    assert "LOSSY" not in caplog.text
    lossy = SpeculativeDecoder.from_pretrained(*models, verification="typical", device="cpu")
    assert "LOSSY" in caplog.text and "LOSSY" in lossy.kernel_path["verify"]
    ours, theirs = (decoder.generate_batch([prompt] * 8, 16, 1.0, seed=0) for decoder in (lossy, exact))
    assert sum(r.accepted_length for r in ours) > sum(r.accepted_length for r in theirs)
    assert all(result.is_lossy for result in ours) and not any(result.is_lossy for result in theirs)
    greedy = lossy.generate(prompt, 16)
    assert greedy.token_ids == exact.generate(prompt, 16).token_ids and not greedy.is_lossy
