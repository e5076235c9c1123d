"""Speculative speculative decoding, with a real second process. test_distribution.py has its sampling."""

import os
import signal

import pytest
import tiny
import torch

from specalign import SpeculativeDecoder, UserError
from specalign.decoding.sampling import Sampler, SamplingParams
from specalign.drafters.ssd import proposer as remote
from specalign.drafters.ssd.outcomes import OutcomeCache, fan_out
from specalign.drafters.stored import StoredDrafter


def load(zoo, **options):
    return SpeculativeDecoder.from_pretrained(zoo.folder("llama"), zoo.trained("llama", "distill")[1], 3, **options)


def test_it_takes_the_usual_rounds_and_outlives_its_draft(zoo, caplog):
    ssd, usual, threads = load(zoo, device="cpu", ssd=True), load(zoo, device="cpu"), torch.get_num_threads()
    prompts = [zoo.rows("llama")[0].prompt_ids, [9], [5, 6] * 120]
    results = ssd.generate_batch(prompts, 40)
    for ours, theirs in zip(results, usual.generate_batch(prompts, 40), strict=True):
        assert (ours.token_ids, ours.acceptance_rate) == (theirs.token_ids, theirs.acceptance_rate)
    assert 0.2 < results[0].ssd.hit_rate < 1 and results[0].ssd.hidden_share < 1 and "SSD is on" in caplog.text
    first, again = (ssd.generate(prompts[0], 20, 1.0, seed=1).token_ids for _ in range(2))
    assert first == again != results[0].token_ids[:20]

    stream = ssd.stream(prompts[0], 40)
    next(stream), next(stream)
    ssd._remote.process.kill()
    list(stream)
    assert stream.result.token_ids == results[0].token_ids and "died (exit code -9)" in stream.result.ssd.failure
    later = ssd.generate(prompts[1], 40)
    assert (later.token_ids, later.accepted_length, later.ssd.failure) == (
        results[1].token_ids,
        1,
        stream.result.ssd.failure,
    )
    assert caplog.text.count("Decoding goes on") == 1 and torch.get_num_threads() == threads


@pytest.mark.slow
def test_a_draft_that_hangs_is_ended(zoo, monkeypatch):
    ssd = load(zoo, device="cpu", ssd=True)
    os.kill(ssd._remote.process.pid, signal.SIGSTOP)
    monkeypatch.setattr(remote, "PATIENCE", 0.2)
    result = ssd.generate([9], 12)
    assert (
        result.token_ids == tiny.reference_answer(zoo.reference("llama"), [9], 12) and "no answer" in result.ssd.failure
    )


@pytest.mark.slow
def test_the_process_ends_with_its_decoder_and_passes_on_a_refusal(zoo, tmp_path):
    process = load(zoo, device="cpu", ssd=True)._remote.process
    assert process.poll() is not None
    other = tiny.make_model(tmp_path, tokenizer=tiny.make_tokenizer(swap=True))
    with pytest.raises(UserError, match="tokenizers differ"):
        SpeculativeDecoder.from_pretrained(zoo.folder("llama"), other, device="cpu", ssd=True)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@torch.inference_mode()
def test_every_prepared_draft_is_the_one_made_on_demand(zoo, family):
    draft, prompt = StoredDrafter.open(zoo.draft(family)).load(zoo.target(family)).draft, list(range(20, 32))
    ahead, plain = (OutcomeCache(draft, 3, 12, 1.0) for _ in range(2))
    ahead.start(prompt, Sampler(SamplingParams(), draft.device))
    ahead.answer([40], 3)
    ahead.prepare()
    assert len(ahead._prepared) == 12 and {len(outcome) for outcome in ahead._prepared} == {1, 2, 3, 4}
    for outcome, prepared in ahead._prepared.items():
        plain.start(prompt, Sampler(SamplingParams(), draft.device))
        assert plain.answer([40, *outcome], 3) == (prepared, False)


@torch.inference_mode()
def test_damping_scales_the_likeliest_tokens_and_nothing_else(zoo):
    draft, logits = StoredDrafter.open(zoo.draft("llama")).load(zoo.target("llama")).draft, []
    for damping in (1.0, 0.25):
        cache = OutcomeCache(draft, 1, 4, damping)
        cache.start([5, 6], Sampler(SamplingParams(0.5), draft.device))
        logits.append(cache.answer([7], 1)[0].logits[0] / 0.5)
    ratios = (logits[1] - logits[0]).exp()[logits[0].argsort(descending=True)]
    assert ratios.tolist() == pytest.approx([0.25] * 3 + [1] * (tiny.NUM_TOKENS - 3), abs=1e-4)


def test_fan_out_follows_the_chance_of_each_outcome():
    assert fan_out(24, 3, 0.2) == [14, 6, 3, 1] and fan_out(24, 3, 0.9) == [4, 4, 4, 12]
