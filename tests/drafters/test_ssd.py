"""Speculative speculative decoding, with a real worker process. test_distribution.py tests its sampling."""

import os
import signal

import pytest
import tiny
import torch

from specalign import SpeculativeDecoder, UserError
from specalign.decoding.sampling import SamplingParams
from specalign.drafters.ssd import proposer as ssd_proposer
from specalign.drafters.ssd.outcomes import OutcomeCache, fan_out
from specalign.drafters.stored import StoredDrafter


def load_decoder(zoo, **options):
    _, checkpoint = zoo.trained("llama", "distill")
    return SpeculativeDecoder.from_pretrained(zoo.folder("llama"), checkpoint, 3, device="cpu", **options)


def load_draft_model(zoo, family):
    return StoredDrafter.open(zoo.draft(family)).load(zoo.target(family)).draft


def worker_process(decoder):
    return decoder._remote.worker.process


@pytest.mark.slow
def test_ssd_takes_the_same_rounds_as_usual_and_survives_a_dead_worker(zoo, caplog):
    ssd = load_decoder(zoo, ssd=True)
    usual = load_decoder(zoo)
    num_threads = torch.get_num_threads()
    prompts = [zoo.rows("llama")[0].prompt_ids, [9], [5, 6] * 120]

    results = ssd.generate_batch(prompts, 40)
    for result, expected in zip(results, usual.generate_batch(prompts, 40), strict=True):
        assert result.token_ids == expected.token_ids
        assert result.acceptance_rate == expected.acceptance_rate
    assert 0.2 < results[0].ssd.hit_rate < 1
    assert results[0].ssd.hidden_share < 1
    assert "SSD is on" in caplog.text

    sampled = ssd.generate(prompts[0], 20, 1.0, seed=1).token_ids
    sampled_again = ssd.generate(prompts[0], 20, 1.0, seed=1).token_ids
    assert sampled == sampled_again != results[0].token_ids[:20]

    # The worker dies in the middle of a request.
    stream = ssd.stream(prompts[0], 40)
    next(stream)
    next(stream)
    worker_process(ssd).kill()
    list(stream)
    assert stream.result.token_ids == results[0].token_ids
    assert "died (exit code -9)" in stream.result.ssd.failure

    later = ssd.generate(prompts[1], 40)
    assert later.token_ids == results[1].token_ids
    assert later.accepted_length == 1
    assert later.ssd.failure == stream.result.ssd.failure
    assert caplog.text.count("Decoding goes on") == 1
    assert torch.get_num_threads() == num_threads


@pytest.mark.slow
def test_a_worker_that_hangs_is_killed(zoo, monkeypatch):
    ssd = load_decoder(zoo, ssd=True)
    os.kill(worker_process(ssd).pid, signal.SIGSTOP)
    monkeypatch.setattr(ssd_proposer, "REPLY_TIMEOUT_SECONDS", 0.2)

    result = ssd.generate([9], 12)
    assert result.token_ids == tiny.reference_answer(zoo.reference("llama"), [9], 12)
    assert "no answer" in result.ssd.failure


@pytest.mark.slow
def test_the_worker_ends_with_its_decoder_and_passes_on_a_loading_error(zoo, tmp_path):
    process = worker_process(load_decoder(zoo, ssd=True))
    assert process.poll() is not None

    mismatched_draft = tiny.make_model(tmp_path, tokenizer=tiny.make_tokenizer(swap=True))
    with pytest.raises(UserError, match="tokenizers differ"):
        SpeculativeDecoder.from_pretrained(zoo.folder("llama"), mismatched_draft, device="cpu", ssd=True)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@torch.inference_mode()
def test_every_prepared_draft_is_the_one_made_on_demand(zoo, family):
    draft = load_draft_model(zoo, family)
    prompt = list(range(20, 32))

    in_advance = OutcomeCache(draft, depth=3, num_outcomes=12, damping=1.0)
    in_advance.start(prompt, SamplingParams(), seed=0)
    in_advance.next_draft([40], 3)
    in_advance.prepare()
    assert len(in_advance._prepared) == 12
    assert {len(outcome) for outcome in in_advance._prepared} == {1, 2, 3, 4}

    on_demand = OutcomeCache(draft, depth=3, num_outcomes=12, damping=1.0)
    for outcome, prepared in in_advance._prepared.items():
        on_demand.start(prompt, SamplingParams(), seed=0)
        chain = on_demand.next_draft([40, *outcome], 3)
        assert chain == prepared
        assert not chain.is_hit


@torch.inference_mode()
def test_damping_scales_the_likeliest_tokens_and_nothing_else(zoo):
    draft = load_draft_model(zoo, "llama")
    temperature = 0.5

    def first_logits(damping):
        cache = OutcomeCache(draft, depth=1, num_outcomes=4, damping=damping)
        cache.start([5, 6], SamplingParams(temperature), seed=0)
        return cache.next_draft([7], 1).logits[0] / temperature

    undamped = first_logits(1.0)
    damped = first_logits(0.25)
    ratios = (damped - undamped).exp()[undamped.argsort(descending=True)]
    assert ratios.tolist() == pytest.approx([0.25] * 3 + [1] * (tiny.NUM_TOKENS - 3), abs=1e-4)


def test_fan_out_follows_the_probability_of_each_outcome():
    assert fan_out(24, depth=3, acceptance=0.2) == [14, 6, 3, 1]
    assert fan_out(24, depth=3, acceptance=0.9) == [4, 4, 4, 12]
