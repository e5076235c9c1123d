"""Compares sampled outputs of four tokens with their exact probabilities, enumerated with transformers alone."""

import itertools
from collections import Counter
from dataclasses import replace
from functools import cache

import architectures
import pytest
import tiny
import torch
import transformers
from scipy.stats import chisquare
from tokenizers import Tokenizer, models

from specalign.decoding.lookup import LookupProposer
from specalign.decoding.loop import Decoder
from specalign.decoding.policies.cost_model import CostModel, DraftCost, TargetCost
from specalign.decoding.request import Request
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.first_layers import FirstLayersProposer
from specalign.drafters.registry import get_method
from specalign.drafters.ssd.proposer import SSDProposer
from specalign.drafters.stored import StoredDrafter
from specalign.kernels.verify import verify_reference

VOCAB = 4
LENGTH = 4
NUM_SAMPLES = 1000
SIGNIFICANCE = 1e-3
PROMPT = [0, 1, 2, 3, 1, 0, 2]
FULL = SamplingParams(1.0)
TRUNCATED = SamplingParams(1.3, top_k=3, top_p=0.9, repetition_penalty=1.2)
CASES = [
    ("distill", "chain:2"),
    ("medusa", "chain:2"),
    ("medusa-own", "tree:4x2"),
    ("eagle3", "chain:2"),
    ("eagle3", "tree:4x2"),
    ("eagle1", "chain:2"),
    ("dspark", "chain:2"),
    ("dspark", "tree:4x2"),
    ("dflash", "chain:2"),
    ("dflash2", "chain:2"),
    ("dflash2", "tree:6x2"),
    ("published", "chain:2"),
    ("lookup", "chain:2"),
    ("lookup", "tree:4x2"),
    ("layers", "chain:2"),
    ("distill", "chain:2@0.31"),
    ("distill", "auto"),
    ("dspark", "auto"),
    ("eagle3+medusa", "auto+lookup"),
]
# Steep enough that the adaptive policy's choices differ from round to round.
COSTS = CostModel(TargetCost([1, 2, 3, 8], [1, 1.05, 1.35, 2.5]), [DraftCost(0.01, 0.01, 0)] * 2)
# Sequences take one to three rounds, so the batch is refilled in nearly every round.
BATCH_SIZE = 100
NUM_BATCHED_SAMPLES = 2000
BATCH_COSTS = CostModel(TargetCost([1, 100, 200, 300, 800], [1, 1, 1.02, 1.05, 2.5]), COSTS.drafters)
# A narrow model has a flat enough distribution. Each family reads only its own keys.
SMALL_HYBRID = {"hidden_size": 16, "initializer_range": 0.07, "linear_key_head_dim": 8, "linear_value_head_dim": 8}


class Bench:
    """Holds a target with a tiny vocabulary, builds drafters for it, and tests a decoder's samples against it."""

    def __init__(self, root, layers, model_type=None):
        words = Tokenizer(models.WordLevel({str(index): index for index in range(VOCAB)}, "0"))
        options = {"vocab_size": VOCAB, "hidden_size": 16, "head_dim": 4, "eos_token_id": None}
        options |= {"tie_word_embeddings": False, "initializer_range": 0.25, "sharpness": 1}
        options["tokenizer"] = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
        self.root = root
        if model_type:
            options = {"vocab_size": VOCAB, "eos_token_id": None, "tokenizer": options["tokenizer"], **SMALL_HYBRID}
            target = architectures.make_model(root / "target", model_type, **options)
            self.draft = architectures.make_model(root / "draft", model_type, seed=5, **options)
        else:
            target = tiny.make_model(root / "target", num_hidden_layers=2, **options)
            self.draft = tiny.make_model(root / "draft", seed=5, num_hidden_layers=1, **options)
        self.target = tiny.load(target, layers=layers)
        self.proposer = cache(self.proposer)
        self.exact = cache(self.exact)

    def decoder(self, drafters, shape, rule="block", costs=COSTS):
        proposers = [self.proposer(drafter) for drafter in drafters.split("+")]
        return Decoder(self.target, proposers, DraftShape.parse(shape), rule=rule, costs=costs)

    def proposer(self, drafter):
        if drafter == "layers":
            return FirstLayersProposer(self.target, 1)
        if drafter == "lookup":
            return LookupProposer()
        if drafter == "published":
            self.proposer("eagle3")
            folder = tiny.with_published_features(self.root / "eagle3" / "step-2", self.root / drafter, window=3)
            return StoredDrafter.open(folder).load(self.target)
        examples = tiny.answered(self.target, tiny.random_prompts(4, vocab=VOCAB), 8, FULL)
        # Barely trained, and with a token missing where the vocabulary can be reduced: a poor q tests the most.
        options = {"vocab_size": 3} if drafter in ("eagle3", "medusa-own", "dspark") else {}
        if drafter == "dflash2":
            options = {"selector_top_k": 3}
        _, folder = tiny.train(self.root, drafter, self.target, examples, self.draft, 2, method_options=options)
        return StoredDrafter.open(folder).load(self.target)

    @torch.no_grad()
    def exact(self, sampling):
        answers = list(itertools.product(range(VOCAB), repeat=LENGTH))
        ids = torch.tensor([PROMPT + list(answer) for answer in answers])
        logits = transformers.AutoModelForCausalLM.from_pretrained(self.root / "target")(ids).logits.double()
        steps = transformers.LogitsProcessorList(
            [
                transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
                transformers.TemperatureLogitsWarper(sampling.temperature),
                transformers.TopKLogitsWarper(sampling.top_k or VOCAB),
                transformers.TopPLogitsWarper(sampling.top_p or 1.0),
            ]
        )
        probabilities = torch.ones(len(answers), dtype=torch.float64)
        for end in range(len(PROMPT), ids.shape[1]):
            probabilities *= steps(ids[:, :end], logits[:, end - 1]).softmax(-1).gather(1, ids[:, end, None])[:, 0]
        return dict(zip(answers, probabilities.tolist(), strict=True))

    def p_value(self, decoder, sampling, batch_size=1, verification_budget=None):
        exact = self.exact(sampling)
        num_samples = NUM_SAMPLES if batch_size == 1 else NUM_BATCHED_SAMPLES
        requests = [Request(PROMPT, LENGTH, sampling, seed=seed) for seed in range(num_samples)]
        outputs = decoder.decode_all(requests, batch_size, verification_budget)
        if decoder.policy.proposers and decoder.rejection_sampler.rule != "typical":
            assert {round_.accepted for output in outputs for round_ in output.rounds} == {0, 1, 2}
        counts = Counter(tuple(output.token_ids) for output in outputs)
        if any(exact[answer] == 0 for answer in counts):
            return 0.0
        # Rare answers are pooled until every cell expects at least eight.
        cells = [[0, 0.0]]
        for answer in sorted(exact, key=exact.get):
            if cells[-1][1] >= 8:
                cells.append([0, 0.0])
            cells[-1][0] += counts[answer]
            cells[-1][1] += exact[answer] * num_samples
        assert len(cells) > 15
        return chisquare(*zip(*cells, strict=True)).pvalue


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("bench"), layers="auto")


@pytest.fixture(scope="module")
def stock_bench(tmp_path_factory):
    """With stock layers, the decoder takes a GPU's steps: it decides before a round, and reads once after it."""
    return Bench(tmp_path_factory.mktemp("stock"), layers="stock")


@pytest.mark.parametrize("index", range(len(CASES)), ids=["-".join(case) for case in CASES])
@pytest.mark.parametrize("turn", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("layers", ["bench", pytest.param("stock_bench", marks=pytest.mark.slow)])
def test_samples_follow_the_target_in_a_refilled_batch(request, layers, turn, index):
    bench = request.getfixturevalue(layers)
    drafter, shape = CASES[index]
    sampling = TRUNCATED if (index + turn + (layers == "bench")) % 2 else FULL
    decoder = bench.decoder(drafter, shape, costs=BATCH_COSTS)
    assert bench.p_value(decoder, sampling, batch_size=BATCH_SIZE) > SIGNIFICANCE


@pytest.mark.sample(6)
@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(CASES)), ids=["-".join(case) for case in CASES])
@pytest.mark.parametrize("turn", [0, 1])
def test_samples_follow_the_target_alone(bench, stock_bench, index, turn):
    drafter, shape = CASES[index]
    sampling = TRUNCATED if (index + turn) % 2 else FULL
    chosen = stock_bench if turn else bench
    assert chosen.p_value(chosen.decoder(drafter, shape), sampling) > SIGNIFICANCE


@pytest.mark.parametrize(
    ("model_type", "drafter", "shape"),
    [
        ("qwen3_5", "mtp", "chain:2"),
        ("qwen3_5_moe", "mtp", "auto+lookup"),
        ("qwen3_next", "distill", "chain:2"),
        ("nemotron_h", "eagle3", "chain:2"),
        ("glm4_moe", "mtp", "tree:4x2"),
    ],
)
@pytest.mark.parametrize("batch_size", [BATCH_SIZE, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_samples_follow_a_hybrid_target_or_one_with_an_mtp_head(tmp_path, model_type, drafter, shape, batch_size):
    bench = Bench(tmp_path, "auto", model_type)
    decoder = bench.decoder(drafter, shape, costs=BATCH_COSTS if batch_size > 1 else COSTS)
    assert bench.p_value(decoder, FULL, batch_size) > SIGNIFICANCE


def test_plain_samples_follow_the_target(bench):
    assert bench.p_value(Decoder(bench.target), TRUNCATED, BATCH_SIZE) > SIGNIFICANCE


def test_the_token_wise_rule_follows_the_target(bench):
    assert bench.p_value(bench.decoder("distill", 2, "token"), FULL, BATCH_SIZE) > SIGNIFICANCE


@pytest.mark.parametrize(("drafters", "shape"), [("distill", "auto"), ("distill+layers", "auto+lookup")])
def test_sequences_under_one_budget_follow_the_target(bench, drafters, shape):
    decoder = bench.decoder(drafters, shape, costs=BATCH_COSTS)
    assert bench.p_value(decoder, TRUNCATED, BATCH_SIZE, verification_budget=3 * BATCH_SIZE) > SIGNIFICANCE


@pytest.mark.slow
def test_ssd_follows_the_target_through_hits_and_misses(bench):
    method = get_method("distill")
    proposer = SSDProposer(method, bench.draft, bench.target, bench.target.placement, 2, 3, damping=0.3)
    decoder = Decoder(bench.target, proposer, DraftShape.chain(2))
    counts = Counter()
    finish = proposer.finish

    def count_and_finish(sequence):
        counts[proposer.report.num_rounds, proposer.report.num_hits] += 1
        finish(sequence)

    proposer.finish = count_and_finish
    assert bench.p_value(decoder, FULL) > SIGNIFICANCE
    assert counts[2, 0] > 50
    assert counts[2, 1] > 50
    proposer.close()


def test_typical_acceptance_does_not_follow_the_target(bench):
    assert bench.p_value(bench.decoder("medusa", 2, "typical"), FULL, BATCH_SIZE) < SIGNIFICANCE


def best_of_two(inputs):
    """Verifies twice with other random numbers, and keeps the longer result."""
    first = verify_reference(inputs)
    second = verify_reference(replace(inputs, uniforms=(inputs.uniforms * 997) % 1))
    is_longer = (second >= 0).sum((1, 2)) > (first >= 0).sum((1, 2))
    return torch.where(is_longer[:, None, None], second, first)


@pytest.mark.parametrize(("drafter", "shape"), [("distill", "auto"), ("eagle3", "tree:4x2")])
def test_a_biased_verifier_is_rejected(bench, drafter, shape):
    decoder = bench.decoder(drafter, shape, costs=BATCH_COSTS)
    decoder.rejection_sampler.verifier = best_of_two
    assert bench.p_value(decoder, FULL, BATCH_SIZE) < SIGNIFICANCE
