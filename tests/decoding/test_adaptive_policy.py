"""Tests the adaptive policy's choices. The costs are given, and speedups are computed from them without a clock."""

import json
import random
from dataclasses import replace
from itertools import accumulate
from operator import mul

import pytest
import tiny
import torch

from specalign import SpeculativeDecoder
from specalign.decoding.batch import Batch
from specalign.decoding.chain_builder import ChainBuilder
from specalign.decoding.draft_tree import Node, NodeSource, draft_from_trees
from specalign.decoding.lookup import LookupProposer, SuffixMatcher
from specalign.decoding.loop import Decoder
from specalign.decoding.policies import cost_files
from specalign.decoding.policies.calibration import Calibration
from specalign.decoding.policies.candidates import merge_with_lookup
from specalign.decoding.policies.cost_model import CostModel, DraftCost, TargetCost
from specalign.decoding.policies.node_selection import count_until_first_unprofitable
from specalign.decoding.policies.round_costs import RoundCosts
from specalign.decoding.proposer import Proposer
from specalign.decoding.request import Request
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.sequence import Sequence
from specalign.decoding.shapes import AUTO, DraftShape
from specalign.drafters.stored import StoredDrafter

PROMPTS = [[5, 80, 33], [9, 12, 200, 41]]
LENGTH = 200
CPU = TargetCost([1, 4, 8, 32], [1, 1.1, 2, 7.5])
GPU = TargetCost([1, 64], [1, 1.2])
DRAFT_COST = DraftCost(first_level_seconds=0.1, next_level_seconds=0.1, catch_up_seconds=0.005)


class SimulatedDrafter(Proposer):
    """Drafts the right token with probability `accuracy(token_ids)`. That is also its confidence, unless one is set."""

    def __init__(self, answers, accuracy, confidence=None):
        self.answers = answers
        self.accuracy = accuracy
        self.confidence = confidence
        self.rng = random.Random(0)
        self.drafted_positions = []
        self.sequences = {}  # by slot

    def start(self, sequence):
        self.sequences[sequence.slot] = sequence

    def propose(self, request):
        sequences = [self.sequences[slot] for slot in request.new.slots.indices.tolist()]
        chain = ChainBuilder(request)
        while True:
            tokens, confidences = zip(*(self.draft_token(s, chain.num_drafted) for s in sequences), strict=True)
            if not chain.add(torch.eye(tiny.NUM_TOKENS)[list(tokens)], torch.tensor(confidences)):
                return chain.draft()

    def draft_token(self, sequence, level):
        prompt = sequence.request.prompt
        true_token_ids = prompt + self.answers[tuple(prompt)] + [0] * AUTO.depth
        position = len(sequence.token_ids) + level
        self.drafted_positions.append(position)

        accuracy = self.accuracy(true_token_ids[:position])
        is_right = self.rng.random() < accuracy
        token = true_token_ids[position] if is_right else (true_token_ids[position] + 1) % tiny.NUM_TOKENS
        return token, float(self.confidence or accuracy)


@pytest.fixture(scope="module", params=["auto", "stock"])
def target(request, zoo):
    """With stock layers, the policy decides from its forecast, as on a GPU. Otherwise it reads each level."""
    return tiny.load(zoo.folder("qwen2"), layers=request.param)


@pytest.fixture(scope="module")
def answers(zoo):
    decoder = Decoder(zoo.target("qwen2"))
    return {tuple(prompt): decoder.decode(prompt, LENGTH, SamplingParams()).token_ids for prompt in PROMPTS}


def run(target, drafter, shape=AUTO, target_cost=CPU):
    """Returns the output for the first prompt, and its speedup if everything takes what the costs say."""
    decoder = Decoder(target, drafter, shape, costs=CostModel(target_cost, [DRAFT_COST]))
    output = decoder.decode(PROMPTS[0], LENGTH, SamplingParams())
    assert output.token_ids == drafter.answers[tuple(PROMPTS[0])]

    draft_seconds = len(drafter.drafted_positions) * DRAFT_COST.next_level_seconds
    if shape.is_adaptive:
        # At worst, the drafter has caught up on every token.
        draft_seconds += LENGTH * DRAFT_COST.catch_up_seconds
    seconds_by_num_nodes = target_cost.seconds_by_num_nodes([0], max_nodes=63)
    target_seconds = sum(seconds_by_num_nodes[round_.offered] for round_ in output.rounds)
    return output, (LENGTH - 1) / (draft_seconds + target_seconds)


def uneven_accuracy(token_ids):
    return 0.3 if token_ids[-1] % 3 == 0 else 0.97


def test_it_beats_every_fixed_length(zoo, answers):
    def speedup(shape):
        return run(zoo.target("qwen2"), SimulatedDrafter(answers, uneven_accuracy), shape)[1]

    best_fixed = max(speedup(DraftShape.chain(length)) for length in (1, 2, 3, 4, 6))
    assert speedup(AUTO) > best_fixed > 1.5


def test_a_drafters_own_calibration_sizes_its_first_draft(zoo, answers):
    def first_size(greedy_calibration):
        drafter = SimulatedDrafter(answers, lambda _: 1.0, confidence=0.3)
        drafter.greedy_calibration = greedy_calibration
        return run(zoo.target("qwen2"), drafter)[0].rounds[0].offered

    assert first_size((1.0, 0.0)) < first_size((1.0, 3.0))


@pytest.mark.sample(2)
@pytest.mark.parametrize("target_cost", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("accuracy", [0.5, 0.85])
def test_its_forecast_alone_comes_close_to_the_best_fixed_length(zoo, answers, accuracy, target_cost):
    target = tiny.load(zoo.folder("qwen2"), layers="stock")

    def speedup(shape):
        return run(target, SimulatedDrafter(answers, lambda _: accuracy), shape, target_cost)[1]

    best_fixed = max(speedup(DraftShape.chain(length)) for length in (1, 2, 3, 4, 6, 8))
    assert speedup(AUTO) > 0.88 * best_fixed > 1.1


def test_it_stops_drafting_for_a_batch_that_is_limited_by_arithmetic(target, answers):
    drafter = SimulatedDrafter(answers, lambda _: 0.5)
    decoder = Decoder(target, drafter, AUTO, costs=CostModel(CPU, [DRAFT_COST]))

    def share_of_drafted_rounds(batch_size):
        requests = [Request(PROMPTS[0], 100, SamplingParams())] * batch_size
        rounds = decoder.decode_all(requests, batch_size)[0].rounds
        return sum(round_.offered > 0 for round_ in rounds) / len(rounds)

    assert share_of_drafted_rounds(16) < 0.05
    assert share_of_drafted_rounds(1) > 0.8


def test_it_drafts_further_where_verifying_is_cheap(target, answers):
    def mean_depth(target_cost):
        output, _ = run(target, SimulatedDrafter(answers, lambda _: 0.85), target_cost=target_cost)
        return sum(round_.offered for round_ in output.rounds) / len(output.rounds)

    assert mean_depth(GPU) > mean_depth(CPU) + 1 > 3


@pytest.mark.parametrize("confidence", [0.05, 0.99])
def test_it_backs_off_from_a_useless_drafter_and_retries_it(target, answers, confidence):
    drafter = SimulatedDrafter(answers, lambda _: 0, confidence)
    _, speedup = run(target, drafter)
    assert speedup > 0.95
    assert max(drafter.drafted_positions) > LENGTH * 0.75


def test_a_drafter_that_becomes_good_is_used_again(target, answers):
    drafter = SimulatedDrafter(answers, lambda token_ids: 0.95 if len(token_ids) > 70 else 0.0, confidence=0.8)
    output, _ = run(target, drafter)
    assert sum(round_.offered == 0 for round_ in output.rounds) > 40
    assert sum(round_.emitted for round_ in output.rounds[-15:]) > 40


def test_each_request_goes_to_the_drafter_that_is_accepted(target, answers):
    def specialist(prompt):
        return SimulatedDrafter(answers, lambda token_ids: 0.85 if token_ids[0] == prompt[0] else 0.1, confidence=0.8)

    drafters = [specialist(prompt) for prompt in PROMPTS]
    decoder = Decoder(target, drafters, AUTO, costs=CostModel(CPU, [DRAFT_COST] * 2))
    requests = [Request(prompt, LENGTH, SamplingParams()) for prompt in PROMPTS]
    for batch_size in (1, 2):
        first, second = decoder.decode_all(requests, batch_size)
        assert first.rounds_by_drafter[0] > 5 * first.rounds_by_drafter[1] > 0
        assert second.rounds_by_drafter[1] > 5 * second.rounds_by_drafter[0] > 0


def test_the_verification_budget_limits_the_targets_pass(target, answers):
    drafter = SimulatedDrafter(answers, lambda _: 0.97)
    decoder = Decoder(target, drafter, AUTO, costs=CostModel(GPU, [DraftCost(0.01, 0.01, 0)]))
    requests = [Request(PROMPTS[0], 60, SamplingParams()), Request(PROMPTS[1], 20, SamplingParams())]

    pass_sizes = []
    embedding = target.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, args: pass_sizes.append(args[0].numel())):
        longer, shorter = decoder.decode_all(requests, batch_size=2, verification_budget=7)

    # The two sequences share the budget equally, until one of them has it alone.
    assert max(pass_sizes) == 7
    assert max(round_.offered for round_ in shorter.rounds) == 2
    assert max(round_.offered for round_ in longer.rounds) == 6


def test_a_threshold_ends_a_chain_before_the_first_doubtful_token(target, answers):
    drafter = SimulatedDrafter(answers, lambda token_ids: 0.2 if len(token_ids) % 5 == 0 else 1.0)
    shape = DraftShape.parse("chain:8@.5")
    output, _ = run(target, drafter, shape)
    assert set(output.rounds[1:-1]) == {(4, 4, 5)}
    assert str(shape) == "chain:8@0.5"


def test_whether_a_sampled_token_is_verified_ignores_later_confidences():
    def num_verified(acceptance_probabilities, costs):
        return count_until_first_unprofitable(list(accumulate(acceptance_probabilities, mul)), costs)

    rng = random.Random(0)
    counts = set()
    for _ in range(300):
        target_seconds = sorted(3 * rng.random() ** 3 for _ in range(30))
        costs = RoundCosts(target_seconds, tokens_per_second=rng.choice([3, 30, 300]))
        probabilities = [rng.random() ** 0.3 for _ in range(6)]
        depth = rng.randint(1, 5)
        with_other_tail = probabilities[:depth] + [rng.random() for _ in range(rng.randint(0, 4))]
        assert (num_verified(probabilities, costs) >= depth) == (num_verified(with_other_tail, costs) >= depth)
        counts.add(num_verified(probabilities, costs))
    assert len(counts) > 3


def test_calibration_corrects_an_overconfident_drafter():
    calibration = Calibration()
    rng = random.Random(0)
    acceptance_by_confidence = {0.6: 0.2, 0.95: 0.7}
    for confidence in [0.6, 0.95] * 200:
        calibration.update(confidence, is_deep=False, is_accepted=rng.random() < acceptance_by_confidence[confidence])

    for confidence, acceptance in acceptance_by_confidence.items():
        assert calibration.acceptance_probability(confidence, is_deep=False) == pytest.approx(acceptance, abs=0.12)


def test_a_seed_fixes_the_output_whatever_came_before(zoo):
    target = zoo.target("llama")
    proposer = StoredDrafter.open(zoo.trained("llama", "distill")[1]).load(target)
    decoder = Decoder(target, proposer, AUTO, costs=tiny.COSTS)

    first = decoder.decode(PROMPTS[0], 30, SamplingParams(1.0), seed=1)
    decoder.decode(PROMPTS[1], 60, SamplingParams(1.0))
    again = decoder.decode(PROMPTS[0], 30, SamplingParams(1.0), seed=1)

    assert (again.token_ids, again.rounds) == (first.token_ids, first.rounds)
    assert any(round_.offered for round_ in first.rounds)


def test_costs_are_measured_once_and_a_damaged_file_is_replaced(zoo, tmp_path, monkeypatch, caplog):
    def num_timed_on_load():
        caplog.clear()
        decoder = SpeculativeDecoder.from_pretrained(zoo.folder("llama"), zoo.draft("llama"), device="cpu")
        assert decoder.draft_shape == "auto"
        return caplog.text.count("Timing")

    monkeypatch.setenv(cost_files.FOLDER_VARIABLE, str(tmp_path / "costs"))
    assert num_timed_on_load() == 2
    assert num_timed_on_load() == 0
    (file,) = [path for path in (tmp_path / "costs").iterdir() if "sizes" in path.read_text()]
    seconds = json.loads(file.read_text())["cost"]["seconds"]
    assert seconds == sorted(seconds)
    assert seconds[0] > 0

    file.write_text("{")
    assert num_timed_on_load() == 1
    assert "is replaced" in caplog.text

    monkeypatch.setenv(cost_files.FOLDER_VARIABLE, str(file / "no-folder"))
    assert num_timed_on_load() == 2
    assert "cannot be kept" in caplog.text


def test_lookup_follows_the_longest_match_and_branches_where_matches_differ():
    def drafted(token_ids, shape):
        lookup = LookupProposer()
        sequence = Sequence(0, Request(token_ids, 99, SamplingParams()), slot=0, max_length=99)
        lookup.start(sequence)
        draft = lookup.draft_on_host(Batch([sequence], torch.device("cpu")), DraftShape.parse(shape))
        return draft.tokens[0, 1:].tolist(), draft.parents[0, 1:].tolist()

    assert drafted([1, 2, 3, 9], 3) == ([], [])
    assert drafted([1, 2, 3, 4, 5, 6, 7, 0, 2, 3, 4, 5, 8, 1, 2, 3, 4, 5], 2)[0] == [6, 7]
    assert drafted([1, 2, 7, 1, 2, 7, 1], 5)[0] == [2, 7, 1, 2, 7]
    assert drafted([1, 2, 3, 0, 1, 2, 4, 9, 1, 2], "tree:3x2") == ([4, 3, 9], [0, 0, 1])


def test_incremental_matches_equal_those_found_afresh():
    rng = random.Random(0)
    matcher = SuffixMatcher()
    shape = DraftShape(depth=4, num_nodes=9)
    token_ids = []
    for _ in range(60):
        new_tokens = rng.choices(range(3), k=rng.randint(1, 4))
        copied_tokens = token_ids[-90:-5] or [1]
        token_ids += rng.choice([new_tokens, copied_tokens])
        assert matcher.build_tree(token_ids, shape) == SuffixMatcher().build_tree(token_ids, shape)


@pytest.mark.parametrize("layers", ["auto", "stock"])
def test_lookup_and_a_drafter_each_add_to_a_merged_tree(zoo, layers):
    target = tiny.load(zoo.folder("llama"), layers=layers)
    prompt = zoo.rows("llama")[0].prompt_ids
    proposer = StoredDrafter.open(zoo.trained("llama", "eagle3")[1]).load(target)
    decoder = Decoder(target, proposer, replace(AUTO, adds_lookup=True), costs=tiny.COSTS)
    record_results = decoder.policy.record_results
    sources_by_round = []

    def record_sources(batch, plan, results, feedback):
        if feedback is not None:
            sources_by_round.append(set(feedback.sources[0, feedback.kept[0, 1:] - 1].tolist()))
        record_results(batch, plan, results, feedback)

    decoder.policy.record_results = record_sources
    output = decoder.decode(prompt, 120, SamplingParams())

    assert output.token_ids == tiny.reference_answer(zoo.reference("llama"), prompt, 120, eos_token_id=None)
    assert any({NodeSource.DRAFTER, NodeSource.LOOKUP} <= sources for sources in sources_by_round)
    assert any(NodeSource.DRAFTER_AND_LOOKUP in sources for sources in sources_by_round)


def test_a_merged_tree_has_each_path_of_both_trees_once():
    rng = random.Random(0)

    def random_tree():
        tree = [Node(0)]
        for _ in range(rng.randint(0, 8)):
            node = Node(rng.randrange(3), parent=rng.randrange(len(tree)), confidence=0.5)
            if all((node.token, node.parent) != (other.token, other.parent) for other in tree):
                tree.append(node)
        return tree

    def paths(draft, row):
        is_real = draft.parents[row] >= 0
        return [tuple(draft.tokens[row, ancestors].tolist()) for ancestors in draft.ancestors()[row, is_real]]

    left, right = (draft_from_trees([random_tree() for _ in range(50)], 50, 8, torch.device("cpu")) for _ in range(2))
    merged, sources = merge_with_lookup(left, right)

    for row in range(50):
        assert sorted(paths(merged, row)) == sorted({*paths(left, row), *paths(right, row)})
        is_shared = sources[row] == NodeSource.DRAFTER_AND_LOOKUP
        assert is_shared.sum() == len({*paths(left, row)} & {*paths(right, row)})
        assert (merged.confidences[row, is_shared] == 0.75).all()
