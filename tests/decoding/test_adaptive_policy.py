"""The scheduler's choices, with costs that are given and time that is counted."""

import json
import random
from dataclasses import replace

import pytest
import tiny
import torch

from specalign import SpeculativeDecoder
from specalign.decoding.draft import ChainBuilder, Proposer
from specalign.decoding.draft_tree import Node
from specalign.decoding.lookup import LookupProposer, Suffixes
from specalign.decoding.loop import Decoder
from specalign.decoding.policies import cost_model as costs
from specalign.decoding.policies.acceptance_stats import Calibration
from specalign.decoding.policies.cost_model import CostModel, DraftCost, PassCost
from specalign.decoding.policies.draft_budget import RoundCosts, share
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.sequence import Request
from specalign.decoding.shapes import AUTO, DraftShape
from specalign.drafters.stored import StoredDrafter

PROMPTS, LENGTH = [[5, 80, 33], [9, 12, 200, 41]], 200
CPU, GPU = PassCost([1, 4, 8, 32], [1, 1.1, 2, 7.5]), PassCost([1, 64], [1, 1.2])
DRAFT = DraftCost(0.1, 0.1, 0.005)


class Guesser(Proposer):
    """Is right as often as `skill(text)` says, and claims that confidence unless it is told to boast."""

    def __init__(self, answers, skill, boast=None):
        self.answers, self.skill, self.boast, self.rng, self.steps = answers, skill, boast, random.Random(0), []

    def start(self, prompt, hidden_states, sampler):
        self.truth, self.sampler = prompt + self.answers[tuple(prompt)], sampler

    def propose(self, sequence, hidden_states, shape, expansion_policy=None):
        chain = ChainBuilder(torch.tensor(sequence[-1:]), self.sampler, shape.depth, expansion_policy)
        while chain.is_open:
            place = len(sequence) + len(chain.tokens) - 1
            skill = self.skill(self.truth[:place])
            token = self.truth[place] + (self.rng.random() >= skill)
            chain.add(torch.eye(tiny.NUM_TOKENS)[[token % tiny.NUM_TOKENS]], torch.tensor([self.boast or skill]))
            self.steps.append(place)
        return chain.draft()


@pytest.fixture(scope="module")
def answers(zoo):
    return {tuple(p): Decoder(zoo.target("qwen2")).decode(p, LENGTH, SamplingParams()).token_ids for p in PROMPTS}


def run(zoo, guessers, shape=AUTO, passes=CPU, prompt=PROMPTS[0]):
    """The answer, and its speedup if everything takes what the costs say."""
    decoder = Decoder(zoo.target("qwen2"), guessers, shape, costs=CostModel(passes, [DRAFT] * len(guessers)))
    decoded, curve = decoder.decode(prompt, LENGTH, SamplingParams()), passes.curve([0], 64)
    assert decoded.token_ids == guessers[0].answers[tuple(prompt)]
    drafting = sum(len(guesser.steps) * DRAFT.step + LENGTH * DRAFT.token * shape.is_adaptive for guesser in guessers)
    return decoded, (LENGTH - 1) / (drafting + sum(curve[round_.offered] for round_ in decoded.rounds))


def patchy(text):
    return 0.3 if text[-1] % 3 == 0 else 0.97


def test_it_beats_every_fixed_length(zoo, answers):
    fixed = [run(zoo, [Guesser(answers, patchy)], DraftShape.chain(length))[1] for length in (1, 2, 3, 4, 6)]
    assert run(zoo, [Guesser(answers, patchy)])[1] > max(fixed) > 1.5


def test_it_drafts_further_where_verifying_is_cheap(zoo, answers):
    def depth(passes):
        rounds = run(zoo, [Guesser(answers, lambda _: 0.85)], passes=passes)[0].rounds
        return sum(round_.offered for round_ in rounds) / len(rounds)

    assert depth(GPU) > depth(CPU) + 1 > 3


@pytest.mark.parametrize("boast", [0.05, 0.99])
def test_a_useless_drafter_rests_and_is_probed(zoo, answers, boast):
    guesser = Guesser(answers, lambda _: 0, boast)
    assert run(zoo, [guesser])[1] > 0.95 and max(guesser.steps) > LENGTH * 0.75


def test_a_drafter_that_becomes_good_is_used_again(zoo, answers):
    decoded, _ = run(zoo, [Guesser(answers, lambda text: 0.95 * (len(text) > 70), 0.8)])
    assert sum(round_.offered == 0 for round_ in decoded.rounds) > 40
    assert sum(round_.emitted for round_ in decoded.rounds[-15:]) > 40


def test_each_request_goes_to_the_drafter_that_is_accepted(zoo, answers):
    guessers = [Guesser(answers, lambda text, first=p[0]: 0.85 if text[0] == first else 0.1, 0.8) for p in PROMPTS]
    decoder = Decoder(zoo.target("qwen2"), guessers, AUTO, costs=CostModel(CPU, [DRAFT] * 2))
    for batch_size in (1, 2):
        first, second = decoder.decode_all(
            [Request(prompt, LENGTH, SamplingParams()) for prompt in PROMPTS], batch_size
        )
        assert first.rounds_by_drafter[0] > 5 * first.rounds_by_drafter[1] > 0
        assert second.rounds_by_drafter[1] > 5 * second.rounds_by_drafter[0] > 0


def test_a_budget_goes_to_the_row_that_is_accepted(zoo, answers):
    target, widths = zoo.target("qwen2"), []
    guesser = Guesser(answers, lambda text: 0.97 if text[0] == PROMPTS[0][0] else 0.3)
    decoder = Decoder(target, guesser, AUTO, costs=CostModel(GPU, [DraftCost(0.01, 0.01, 0)]))
    with target.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: widths.append(args[0].numel())):
        good, poor = decoder.decode_all([Request(prompt, 60, SamplingParams()) for prompt in PROMPTS], 2, budget=7)
    assert max(widths) == 7
    assert sum(round_.offered for round_ in good.rounds[:8]) > 4 * sum(round_.offered for round_ in poor.rounds[:8])


def test_a_threshold_ends_a_chain_before_the_first_doubtful_token(zoo, answers):
    guesser, shape = Guesser(answers, lambda text: 0.2 if len(text) % 5 == 0 else 1.0), DraftShape.parse("chain:8@.5")
    decoded, _ = run(zoo, [guesser], shape)
    assert set(decoded.rounds[1:-1]) == {(4, 4, 5)} and str(shape) == "chain:8@0.5"


def test_whether_a_sampled_token_is_verified_ignores_later_confidences():
    rng, counts = random.Random(0), set()

    def num_kept(chances, prices):
        nodes = [Node(0)]
        for chance in chances:
            nodes.append(Node(0, len(nodes) - 1, survival=nodes[-1].survival * chance))
        return len(share([nodes], [True], prices, 99)[0]) - 1

    for _ in range(300):
        prices = RoundCosts(sorted(3 * rng.random() ** 3 for _ in range(30)), rng.choice([3, 30, 300]))
        chances, place = [rng.random() ** 0.3 for _ in range(6)], rng.randint(1, 5)
        others = chances[:place] + [rng.random() for _ in range(rng.randint(0, 4))]
        assert (num_kept(chances, prices) >= place) == (num_kept(others, prices) >= place)
        counts.add(num_kept(chances, prices))
    assert len(counts) > 3


def test_calibration_corrects_a_drafter_that_is_too_sure():
    calibration, rng = Calibration(), random.Random(0)
    for confidence in [0.6, 0.95] * 200:
        calibration.observe(confidence, False, rng.random() < {0.6: 0.2, 0.95: 0.7}[confidence])
    assert [calibration.chance(each, False) for each in (0.6, 0.95)] == pytest.approx([0.2, 0.7], abs=0.12)


def test_a_seed_fixes_the_output_whatever_came_before(zoo):
    target = zoo.target("llama")
    decoder = Decoder(
        target, StoredDrafter.open(zoo.trained("llama", "distill")[1]).load(target), AUTO, costs=tiny.COSTS
    )
    first = decoder.decode(PROMPTS[0], 30, SamplingParams(1.0), seed=1)
    decoder.decode(PROMPTS[1], 60, SamplingParams(1.0))
    again = decoder.decode(PROMPTS[0], 30, SamplingParams(1.0), seed=1)
    assert (again.token_ids, again.rounds) == (first.token_ids, first.rounds) and any(r.offered for r in first.rounds)


def test_costs_are_measured_once_and_a_torn_file_is_replaced(zoo, tmp_path, monkeypatch, caplog):
    def load():
        caplog.clear()
        decoder = SpeculativeDecoder.from_pretrained(zoo.folder("llama"), zoo.draft("llama"), device="cpu")
        assert decoder.draft_shape == "auto"
        return caplog.text.count("Timing")

    monkeypatch.setenv(costs.FOLDER_VARIABLE, str(tmp_path / "costs"))
    assert [load(), load()] == [2, 0]
    (file,) = (path for path in (tmp_path / "costs").iterdir() if "sizes" in path.read_text())
    seconds = json.loads(file.read_text())["cost"]["seconds"]
    assert seconds == sorted(seconds) and seconds[0] > 0
    file.write_text("{")
    assert load() == 1 and "is replaced" in caplog.text
    monkeypatch.setenv(costs.FOLDER_VARIABLE, str(file / "no-folder"))
    assert load() == 2 and "cannot be kept" in caplog.text


def test_lookup_follows_the_longest_match_and_branches_where_matches_part(zoo):
    def drafted(text, shape):
        lookup = LookupProposer(zoo.target("llama"))
        lookup.start(text[:1], {}, None)
        draft = lookup.propose(text, {}, DraftShape.parse(shape))
        return draft.tokens.tolist()[1:], draft.parents.tolist()[1:]

    assert drafted([1, 2, 3, 9], 3) == ([], [])
    assert drafted([1, 2, 3, 4, 5, 6, 7, 0, 2, 3, 4, 5, 8, 1, 2, 3, 4, 5], 2)[0] == [6, 7]
    assert drafted([1, 2, 7, 1, 2, 7, 1], 5)[0] == [2, 7, 1, 2, 7]
    assert drafted([1, 2, 3, 0, 1, 2, 4, 9, 1, 2], "tree:3x2") == ([4, 3, 9], [0, 0, 1])


def test_matches_kept_up_token_by_token_equal_those_found_afresh():
    rng, text, suffixes = random.Random(0), [], Suffixes()
    for _ in range(60):
        text += rng.choice([rng.choices(range(3), k=rng.randint(1, 4)), text[-90:-5] or [1]])
        assert suffixes.sketch(text, DraftShape(4, 9)) == Suffixes().sketch(text, DraftShape(4, 9))


def test_lookup_and_a_drafter_each_add_to_a_shared_tree(zoo):
    target, row = zoo.target("llama"), zoo.rows("llama")[0]
    proposer = StoredDrafter.open(zoo.trained("llama", "eagle3")[1]).load(target)
    decoder = Decoder(target, proposer, replace(AUTO, adds_lookup=True), costs=tiny.COSTS)
    learn, passes = decoder.policy.learn, []

    def watch(verdicts):
        passes.append({node.source for plan in decoder.policy._plans for node in plan.verified[1:]})
        learn(verdicts)

    decoder.policy.learn = watch
    decoded = decoder.decode(row.prompt_ids, 120, SamplingParams())
    assert decoded.token_ids == tiny.reference_answer(zoo.reference("llama"), row.prompt_ids, 120, eos_token_id=None)
    assert any({"drafted", "found"} <= sources for sources in passes) and any("both" in sources for sources in passes)
