from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tiny

from specalign.decoding.lookup import LookupProposer
from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.sequence import RequestOutput, RoundStats
from specalign.decoding.shapes import DraftShape
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.comparison import Candidate, Workload, compare
from specalign.evaluation.exactness import first_differences
from specalign.evaluation.figures import figures, gain
from specalign.evaluation.metrics import Acceptance, bootstrap
from specalign.evaluation.report.text import decision, headline, notes, recommend
from specalign.evaluation.sweep import findings, sweep
from specalign.evaluation.timing import benchmark_interleaved


def test_the_definitions_on_a_worked_example():
    acceptance = Acceptance.of([RoundStats(3, accepted, accepted + 1) for accepted in (3, 0, 1, 2)])
    assert (acceptance.accepted_length, acceptance.acceptance_rate) == (2.5, 0.5)
    assert acceptance.by_position == [0.75, 0.5, 0.25]
    assert acceptance.conditional_by_position == pytest.approx([0.75, 2 / 3, 0.5])


def test_intervals_cover_the_truth_about_as_often_as_they_claim():
    rng = np.random.default_rng(0)
    intervals = [bootstrap(np.divide, rng.poisson(20, 24), rng.poisson(10, 24))[1] for _ in range(200)]
    assert 0.88 <= np.mean([low <= 2 <= high for low, high in intervals]) <= 0.99
    assert bootstrap(np.divide, [3], [2]) == (1.5, None) and bootstrap(np.divide, [0, 0], [0, 0]) == (None, None)


def answer(num_rounds, seconds=1.0, prefill=1.0, token=0):
    return RequestOutput([token] * 61, "length", [RoundStats(3, 0, 60 // num_rounds)] * num_rounds, prefill, seconds)


def test_a_gain_is_paired():
    """The prompts differ from each other far more than the two drafters do."""
    better, worse = [answer(n) for n in (15, 20, 30, 55)], [answer(n + 2) for n in (15, 20, 30, 55)]
    assert gain(better, worse)["accepted_length_gain_interval"][0] > 0


def test_prefill_counts_only_end_to_end_and_differences_are_counted():
    result = figures([answer(30, 1, 5), answer(30, 1, 5, token=1)], [answer(60, 2, 1)] * 2, is_greedy=True)
    assert (result["tokens_per_second"], result["speedup"], result["end_to_end_speedup"]) == (60, 2, 0.5)
    assert (result["matches_plain"], result["verdict"]) == (0.5, "faster")


def test_a_drafter_as_costly_as_the_target_is_reported_as_slower(zoo):
    target, passes = tiny.load(zoo.folder("llama")), []
    proposer = StoredDrafter.open(zoo.draft("llama")).load(target)
    for model in (target.model, proposer.draft.model):
        model.register_forward_pre_hook(lambda *_: passes.append(1))
    decoders = [Decoder(target, p, DraftShape.chain(3), clock=lambda: len(passes)) for p in (None, proposer)]
    plain, drafted = benchmark_interleaved(decoders, tiny.random_prompts(4), 16, SamplingParams(), (), 0, "")
    labels = {"step": 0, "dataset": "d", "temperature": 0, "chain_acceptance_by_position": [], "draft_shape": "chain:3"}
    labels["backend"] = "specalign"
    results = [
        labels | {"name": name, "method": name} | figures(outputs, plain, True)
        for name, outputs in (("plain", plain), ("distill", drafted))
    ]
    assert results[0]["tokens_per_second"] == 1 and results[1]["speedup"] < 0.5 and results[1]["verdict"] == "slower"
    report = {"recommendation": recommend(results, results), "audit": {"passed": True}, "untimed_because": None}
    assert headline(report) == "Keep plain decoding" and "slower than plain" in decision(report)


def test_the_choice_ignores_the_evaluation_prompts():
    def result(name, speedup):
        figures = {"speedup": speedup, "speedup_interval": None, "verdict": "faster", "backend": "specalign"}
        return {"name": name, "method": name, "step": 1, "draft_shape": "chain:3"} | figures

    choice = recommend([result("a", 1.5), result("b", 1.2)], [result("a", 1.1), result("b", 3.0)])
    assert (choice["name"], choice["speedup"]) == ("a", 1.1)


def test_decoders_take_turns_in_rotating_order(zoo, monkeypatch):
    decoders, order = [Decoder(zoo.target("llama")) for _ in range(2)], []
    monkeypatch.setattr(Decoder, "decode", lambda self, prompt, *a, **k: order.append((decoders.index(self), *prompt)))
    benchmark_interleaved(decoders, [[7], [8]], 4, SamplingParams(), (), 0, "")
    assert order[2:] == [(0, 7), (1, 7), (1, 8), (0, 8)]


def test_grouping_for_memory_changes_no_acceptance(zoo):
    chain, tree = DraftShape.chain(3), DraftShape(3, 6)
    eagle = StoredDrafter.open(zoo.trained("llama", "eagle3")[1])
    candidates = [Candidate("lookup", "lookup", None, LookupProposer, [chain, tree])]
    candidates.append(Candidate("eagle", "eagle", 1, eagle.load, [chain, tree], untrained=candidates[0]))
    workload = Workload("d", [row.prompt_ids for row in zoo.rows("llama")], 12, SamplingParams(), (), 0)
    together, apart = (compare(zoo.target("llama"), candidates, workload, size) for size in (8, 1))
    assert [r["draft_shape"] for r in apart] == ["none", *["chain:3", "tree:6x3"] * 2]
    assert [r["accepted_length"] for r in together] == [r["accepted_length"] for r in apart]
    assert apart[3]["accepted_length_gain"] == pytest.approx(apart[3]["accepted_length"] - apart[1]["accepted_length"])
    assert apart[4]["chain_acceptance_by_position"] == apart[3]["acceptance_by_position"]


def test_a_difference_comes_with_its_position_and_logit_gap(zoo):
    target, prompt = tiny.load(zoo.folder("llama"), dtype="bfloat16"), [5, 80, 33]
    plain = Decoder(target).decode(prompt, 6, SamplingParams())
    best = target(target.tensor(prompt + plain.token_ids[:4])[None]).logits[0, -1].float().topk(2)
    other = replace(plain, token_ids=[*plain.token_ids[:4], int(best.indices[1]), 0])
    (difference,) = first_differences(target, [prompt] * 2, [plain, other], [plain] * 2)
    assert difference == {"prompt": 1, "position": 4, "logit_gap": pytest.approx(float(-best.values.diff()), abs=0.05)}


def test_looping_answers_are_counted_and_set_apart():
    fresh = RequestOutput(list(range(41)), "length", [RoundStats(3, 1, 2)] * 20, 1, 1)
    looping = RequestOutput([*range(11), *[*range(6)] * 5], "length", [RoundStats(3, 3, 4)] * 10, 1, 1)
    outputs = [fresh, fresh, fresh, looping]
    result = figures(outputs, outputs, False) | {"name": "a", "method": "eagle", "step": 1, "draft_shape": "chain:3"}
    assert (result["looping_share"], result["accepted_length_without_loops"]) == (0.25, 2) and result[
        "accepted_length"
    ] > 2.2
    (note,) = notes([result])
    assert note.startswith("25% of the answers repeat") and note.endswith("2.00.")


@pytest.mark.parametrize(
    ("verdicts", "finding"),
    [
        (["faster", "faster", "slower"], "stops paying at batch size 16, where it is slower"),
        (["unclear", "faster", "faster"], "still pays at batch size 16"),
        (["unclear", "slower", "slower"], "does not pay even at batch size 1, where it is not clearly faster"),
    ],
)
def test_a_sweep_says_where_speculation_stops_paying(verdicts, finding):
    result = {"name": "a", "method": "eagle", "step": 1, "draft_shape": "auto", "context_length": None}
    (line,) = findings([result | {"batch_size": 4**index, "verdict": each} for index, each in enumerate(verdicts)])
    assert finding in line


def test_a_sweep_counts_a_shared_pass_once(zoo, monkeypatch):
    target, passes = tiny.load(zoo.folder("llama")), []
    target.model.register_forward_pre_hook(lambda *_: passes.append(1))
    monkeypatch.setattr("specalign.evaluation.sweep.Decoder", partial(Decoder, clock=lambda: len(passes)))
    candidate, workload = (
        Candidate("a", "lookup", None, LookupProposer, []),
        Workload("d", [[5], [6, 7]], 9, SamplingParams(), (), 0),
    )
    results = sweep(target, candidate, [], workload, [1, 4], [])
    assert [(result["tokens_per_second"], result["mean_rows"]) for result in results] == [(1, 1), (4, 4)]
