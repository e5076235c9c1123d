"""The figures of a result, the comparison that measures them, and the sweep."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tiny

from specalign.decoding.lookup import LookupProposer
from specalign.decoding.loop import Decoder
from specalign.decoding.request import RequestOutput, RoundStats
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.comparison import compare
from specalign.evaluation.exactness import first_differences
from specalign.evaluation.figures import accepted_length_gain, result_from_outputs
from specalign.evaluation.metrics import Acceptance, bootstrap
from specalign.evaluation.report.wording import result_notes, sweep_findings
from specalign.evaluation.results import Setup, SweepResult
from specalign.evaluation.sweep import sweep
from specalign.evaluation.timing import benchmark_interleaved
from specalign.evaluation.workload import Candidate, Workload

SETUP = Setup(name="a", method="eagle", step=1, draft_shape="chain:3", dataset="d", temperature=0)


def test_the_definitions_on_a_worked_example():
    acceptance = Acceptance.of([RoundStats(3, accepted, accepted + 1) for accepted in (3, 0, 1, 2)])
    assert (acceptance.accepted_length, acceptance.acceptance_rate) == (2.5, 0.5)
    assert acceptance.by_position == [0.75, 0.5, 0.25]
    assert acceptance.conditional_by_position == pytest.approx([0.75, 2 / 3, 0.5])


def test_intervals_cover_the_truth_about_as_often_as_they_claim():
    rng = np.random.default_rng(0)
    intervals = [bootstrap(np.divide, rng.poisson(20, 24), rng.poisson(10, 24)).interval for _ in range(200)]
    assert 0.88 <= np.mean([low <= 2 <= high for low, high in intervals]) <= 0.99
    assert bootstrap(np.divide, [3], [2]) == (1.5, None)
    assert bootstrap(np.divide, [0, 0], [0, 0]) == (None, None)


def answer(num_rounds, decode_seconds=1.0, prefill_seconds=1.0, token=0):
    """An output of 60 tokens after the prefill's."""
    rounds = [RoundStats(3, 0, 60 // num_rounds)] * num_rounds
    return RequestOutput([token] * 61, "length", rounds, prefill_seconds, decode_seconds)


def test_a_gain_is_paired():
    """The prompts differ from each other far more than the two drafters do."""
    better = [answer(num_rounds) for num_rounds in (15, 20, 30, 55)]
    worse = [answer(num_rounds + 2) for num_rounds in (15, 20, 30, 55)]
    assert accepted_length_gain(better, worse).interval[0] > 0


def test_prefill_counts_only_end_to_end_and_differences_are_counted():
    drafted = [answer(30, prefill_seconds=5), answer(30, prefill_seconds=5, token=1)]
    plain = [answer(60, decode_seconds=2)] * 2
    result = result_from_outputs(SETUP, drafted, plain, is_greedy=True)
    assert (result.tokens_per_second, result.speedup, result.end_to_end_speedup) == (60, 2, 0.5)
    assert (result.matches_plain, result.verdict) == (0.5, "faster")


def test_decoders_take_turns_in_rotating_order(zoo, monkeypatch):
    decoders = [Decoder(zoo.target("llama")) for _ in range(2)]
    order = []
    monkeypatch.setattr(Decoder, "decode", lambda self, prompt, *a, **k: order.append((decoders.index(self), *prompt)))
    benchmark_interleaved(decoders, [[7], [8]], 4, SamplingParams(), stop_ids=(), seed=0, title="")
    assert order[2:] == [(0, 7), (1, 7), (1, 8), (0, 8)]  # the first two are the warm-up


def test_grouping_for_memory_changes_no_acceptance(zoo):
    shapes = [DraftShape.chain(3), DraftShape(depth=3, num_nodes=6)]
    stored = StoredDrafter.open(zoo.trained("llama", "eagle3")[1])
    lookup = Candidate("lookup", "lookup", None, lambda _: LookupProposer(), shapes)
    eagle = Candidate("eagle", "eagle", 1, stored.load, shapes, untrained=lookup)
    prompts = [example.prompt_ids for example in zoo.rows("llama")]
    workload = Workload("d", prompts, 12, SamplingParams(), stop_ids=(), seed=0)

    together = compare(zoo.target("llama"), [lookup, eagle], workload, max_loaded=8)
    apart = compare(zoo.target("llama"), [lookup, eagle], workload, max_loaded=1)
    assert [result.draft_shape for result in apart] == ["none", "chain:3", "tree:6x3", "chain:3", "tree:6x3"]
    assert [result.accepted_length for result in together] == [result.accepted_length for result in apart]

    _, lookup_chain, _, eagle_chain, eagle_tree = apart
    assert eagle_chain.accepted_length_gain == pytest.approx(eagle_chain.accepted_length - lookup_chain.accepted_length)
    assert eagle_tree.chain_acceptance_by_position == eagle_chain.acceptance_by_position


def test_a_difference_comes_with_its_position_and_logit_gap(zoo):
    target = tiny.load(zoo.folder("llama"), dtype="bfloat16")
    prompt = [5, 80, 33]
    plain = Decoder(target).decode(prompt, 6, SamplingParams())
    best_two = target(target.tensor(prompt + plain.token_ids[:4])[None]).logits[0, -1].float().topk(2)
    differing = replace(plain, token_ids=[*plain.token_ids[:4], int(best_two.indices[1]), 0])

    (difference,) = first_differences(target, [prompt] * 2, [plain, differing], [plain] * 2)
    assert (difference.prompt, difference.position) == (1, 4)
    assert difference.logit_gap == pytest.approx(float(-best_two.values.diff()), abs=0.05)


def test_looping_answers_are_counted_and_set_apart():
    varied = RequestOutput(list(range(41)), "length", [RoundStats(3, 1, 2)] * 20, 1, 1)
    looping = RequestOutput([*range(11), *[*range(6)] * 5], "length", [RoundStats(3, 3, 4)] * 10, 1, 1)
    outputs = [varied, varied, varied, looping]

    result = result_from_outputs(SETUP, outputs, outputs, is_greedy=False)
    assert (result.looping_share, result.accepted_length_without_loops) == (0.25, 2)
    assert result.accepted_length > 2.2
    (note,) = result_notes([result])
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
    result = SweepResult(**vars(SETUP), accepted_length=2, context_length=None, num_batches=3, mean_rows=None)
    results = [replace(result, batch_size=4**index, verdict=verdict) for index, verdict in enumerate(verdicts)]
    (line,) = sweep_findings(results)
    assert finding in line


def test_a_sweep_counts_a_shared_pass_once(zoo, monkeypatch):
    target = tiny.load(zoo.folder("llama"))
    passes = []
    target.head.embedding.register_forward_pre_hook(lambda *_: passes.append(1))
    monkeypatch.setattr("specalign.evaluation.sweep.Decoder", partial(Decoder, clock=lambda: len(passes)))

    candidate = Candidate("a", "lookup", None, lambda _: LookupProposer(), shapes=[])
    workload = Workload("d", [[5], [6, 7]], 9, SamplingParams(), stop_ids=(), seed=0)
    results = sweep(target, candidate, [], workload, batch_sizes=[1, 4], context_lengths=[])
    assert [(result.tokens_per_second, result.mean_rows) for result in results] == [(1, 1), (4, 4)]
