"""Compares greedy output with transformers' `generate`, for every trained drafter on every model family."""

from functools import cache

import pytest
import tiny

from specalign import SpeculativeDecoder

# Each family trains every drafter, so those that resemble another are left to the slow tier.
FAMILIES = [
    pytest.param(family, marks=[] if family in ("llama", "gemma2", "gpt2", "adapter") else pytest.mark.slow)
    for family in [*tiny.FAMILIES, "adapter"]
]


@cache
def prompts_and_answers(zoo, family):
    # A training prompt makes drafts succeed, and a new one makes them fail.
    prompts = [zoo.rows(family)[0].prompt_ids, tiny.random_prompts(1, seed=9)[0]]
    return prompts, [tiny.reference_answer(zoo.reference(family), prompt, 30) for prompt in prompts]


@pytest.mark.parametrize("drafter", [*tiny.DRAFTERS, "lookup", None])
@pytest.mark.parametrize("family", FAMILIES)
def test_output_equals_transformers(zoo, family, drafter):
    is_trained = drafter in tiny.DRAFTERS
    folder = zoo.trained(family, drafter)[1] if is_trained else drafter
    prompts, expected = prompts_and_answers(zoo, family)
    for shape in (3, "tree:10x3") if is_trained and drafter != "distill" else (3,):
        decoder = SpeculativeDecoder.from_pretrained(zoo.folder(family), folder, shape, device="cpu")
        seen = decoder.generate(prompts[0], 30)
        unseen = decoder.generate(prompts[1], 30)
        assert [seen.token_ids, unseen.token_ids] == expected
        if is_trained:
            assert seen.accepted_length > 1.2
            assert min(seen.acceptance_rate, unseen.acceptance_rate) < 1


@pytest.mark.gpu
@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
def test_training_and_fused_decoding_on_a_gpu(zoo, tmp_path, drafter):
    target = tiny.load(zoo.folder("llama"), "cuda")
    examples = zoo.rows("llama")
    trainer, folder = tiny.train(tmp_path, drafter, target, examples, zoo.draft("llama"))
    assert trainer.uses_bf16
    for shape in (3,) if drafter == "distill" else (3, "tree:10x3"):
        decoder = SpeculativeDecoder.from_pretrained(zoo.folder("llama"), folder, shape)
        result = decoder.generate(examples[0].prompt_ids, 24)
        assert decoder.kernel_path["verify"] == "triton"
        assert result.accepted_length > 1.2
        assert result.token_ids == tiny.reference_answer(zoo.reference("llama"), examples[0].prompt_ids, 24)
        sampled = [decoder.generate(examples[0].prompt_ids, 24, 1.0, top_p=0.9, seed=1).token_ids for _ in range(2)]
        assert sampled[0] == sampled[1] != result.token_ids


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
def test_a_bf16_target_trains_a_drafter_that_is_accepted(zoo, tmp_path, drafter, device):
    target = tiny.load(zoo.folder("llama"), device, dtype="bfloat16")
    examples = tiny.answered(target, tiny.random_prompts(2), 12)
    _, folder = tiny.train(tmp_path, drafter, target, examples, zoo.draft("llama"), steps=20)
    shape = 3 if drafter == "distill" else "tree:10x3"
    decoder = SpeculativeDecoder.from_pretrained(zoo.folder("llama"), folder, shape, device=device, dtype="bfloat16")
    assert (
        max(decoder.generate(example.prompt_ids, 12, stop_token_ids=()).accepted_length for example in examples) > 1.2
    )
