"""Tests the correction of the target's stored timings. A made-up clock stands in for the machine."""

from types import SimpleNamespace

import pytest
import tiny

from specalign.decoding import round as round_module
from specalign.decoding.loop import Decoder
from specalign.decoding.policies import choice
from specalign.decoding.policies.cost_model import CostModel, DraftCost, TargetCost
from specalign.decoding.policies.pass_times import PassTimeCorrection
from specalign.decoding.policies.round_costs import MAX_COSTED_NODES
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import AUTO
from specalign.drafters.common.draft_model_proposer import DraftModelProposer

# Passes of up to 4 tokens wait for memory. The stale timings are from a moment at which that was slow.
TRUE = TargetCost([1, 4, 40], [1, 1, 19])
STALE = TargetCost([1, 8, 40], [3, 3, 19])
DRAFT_COST = DraftCost(0.01, 0.01, 0.001)
LENGTH = 100


def decode(zoo, monkeypatch, stored, actual, is_given=False, sampling=SamplingParams(), seed=None):  # noqa: B008
    """Decodes on a machine whose passes take the `actual` times. Returns the output, and the time of those passes."""
    draft = tiny.load(zoo.folder("llama"))
    draft.model.model.norm.weight[::3] *= 0.3
    costs = CostModel(stored, [DRAFT_COST])
    monkeypatch.setattr(choice, "load_costs", lambda *_: costs)
    decoder = Decoder(zoo.target("llama"), DraftModelProposer(draft), AUTO, costs=costs if is_given else None)

    pass_seconds = []
    forward_draft = decoder.round_runner.forward_draft

    def timed(inputs, draft, aux_layer_ids):
        pass_seconds.append(actual.seconds_by_num_nodes([0], MAX_COSTED_NODES)[draft.num_drafted])
        return forward_draft(inputs, draft, aux_layer_ids)

    decoder.round_runner.forward_draft = timed
    monkeypatch.setattr(round_module, "time", SimpleNamespace(perf_counter=lambda: sum(pass_seconds)))
    return decoder.decode(zoo.rows("llama")[0].prompt_ids, LENGTH, sampling, seed=seed), sum(pass_seconds)


def test_the_policy_recovers_from_stale_timings_unless_they_were_given(zoo, monkeypatch):
    _, best_seconds = decode(zoo, monkeypatch, TRUE, TRUE, is_given=True)
    _, stale_seconds = decode(zoo, monkeypatch, STALE, TRUE, is_given=True)
    output, seconds = decode(zoo, monkeypatch, STALE, TRUE)

    prompt = zoo.rows("llama")[0].prompt_ids
    assert output.token_ids == tiny.reference_answer(zoo.reference("llama"), prompt, LENGTH, eos_token_id=None)
    assert stale_seconds > 1.3 * best_seconds
    assert seconds - best_seconds < 0.5 * (stale_seconds - best_seconds)


def test_a_seeded_sample_does_not_depend_on_the_clock(zoo, monkeypatch):
    fast, slow = (
        decode(zoo, monkeypatch, STALE, actual, sampling=SamplingParams(1.0), seed=0)[0] for actual in (TRUE, STALE)
    )
    assert (fast.token_ids, fast.rounds) == (slow.token_ids, slow.rounds)


def test_an_interruption_counts_little_and_a_lasting_slowdown_reaches_every_size():
    stored = TRUE.seconds_by_num_nodes([0], MAX_COSTED_NODES)
    correction = PassTimeCorrection()

    def after(*times):
        for seconds in times:
            correction.record(3, seconds, stored[3])
        return correction.corrected(stored)[3:]

    assert after(*[1.0] * 20, 500.0) == pytest.approx(stored[3:], rel=0.02)
    assert after(*[2.0] * 200) == pytest.approx([2 * seconds for seconds in stored[3:]], rel=0.1)
