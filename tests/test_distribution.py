"""Sampled answers of four tokens against their exact probabilities, enumerated with transformers alone."""

import itertools
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import tiny
import torch
import transformers
from scipy.stats import chisquare
from tokenizers import Tokenizer, models

from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import Sampling
from specalign.decoding.shapes import DraftShape
from specalign.drafters.lookup import LookupProposer
from specalign.drafters.stored import StoredDrafter
from specalign.kernels.verify import verify_reference

VOCAB, LENGTH, NUM_SAMPLES, LEVEL = 4, 4, 1000, 1e-3
PROMPT = [0, 1, 2, 3, 1, 0, 2]
FULL, TRUNCATED = Sampling(1.0), Sampling(1.3, top_k=3, top_p=0.9, repetition_penalty=1.2)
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
    ("published", "chain:2"),
    ("lookup", "chain:2"),
]


class World:
    def __init__(self, root):
        words = Tokenizer(models.WordLevel({str(index): index for index in range(VOCAB)}, "0"))
        options = {"vocab_size": VOCAB, "hidden_size": 16, "head_dim": 4, "eos_token_id": None}
        options |= {"tie_word_embeddings": False, "initializer_range": 0.25, "sharpness": 1}
        options["tokenizer"] = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
        self.root, self.target = root, tiny.load(tiny.make_model(root / "target", num_hidden_layers=2, **options))
        self.draft = tiny.make_model(root / "draft", seed=5, num_hidden_layers=1, **options)
        self.proposer, self.exact = cache(self.proposer), cache(self.exact)

    def proposer(self, drafter):
        if drafter == "lookup":
            return LookupProposer(self.target)
        if drafter == "published":
            self.proposer("eagle3")
            folder = tiny.with_published_features(self.root / "eagle3" / "step-2", self.root / drafter, window=3)
            return StoredDrafter.open(folder).load(self.target)
        rows = tiny.answered(self.target, tiny.random_prompts(4, vocab=VOCAB), 8, FULL)
        # Barely trained, and with a token missing where the vocabulary can be reduced: a poor q tests the most.
        options = {"vocab_size": 3} if drafter in ("eagle3", "medusa-own", "dspark") else {}
        _, folder = tiny.train(self.root, drafter, self.target, rows, self.draft, 2, method_options=options)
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
        chance = torch.ones(len(answers), dtype=torch.float64)
        for end in range(len(PROMPT), ids.shape[1]):
            chance *= steps(ids[:, :end], logits[:, end - 1]).softmax(-1).gather(1, ids[:, end, None])[:, 0]
        return dict(zip(answers, chance.tolist(), strict=True))

    def p_value(self, decoder, sampling):
        exact = self.exact(sampling)
        outputs = [decoder.decode(PROMPT, LENGTH, sampling, seed=seed) for seed in range(NUM_SAMPLES)]
        if decoder.proposer:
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
            cells[-1][1] += exact[answer] * NUM_SAMPLES
        assert len(cells) > 15
        return chisquare(*zip(*cells, strict=True)).pvalue


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("world"))


@pytest.mark.parametrize("sampling", [FULL, TRUNCATED], ids=["full", "truncated"])
@pytest.mark.parametrize(("drafter", "shape"), CASES)
def test_samples_follow_the_target(world, drafter, shape, sampling):
    assert world.p_value(Decoder(world.target, world.proposer(drafter), DraftShape.parse(shape)), sampling) > LEVEL


def test_plain_samples_follow_the_target(world):
    assert world.p_value(Decoder(world.target), TRUNCATED) > LEVEL


def second_chance(inputs):
    """Verifies twice with other random numbers, and keeps the longer result."""
    verdicts = [verify_reference(inputs), verify_reference(replace(inputs, uniforms=(inputs.uniforms * 997) % 1))]
    return max(verdicts, key=lambda verdict: int((verdict[0] >= 0).sum()))


@pytest.mark.parametrize(("drafter", "shape"), CASES)
def test_a_biased_verifier_is_rejected(world, drafter, shape):
    decoder = Decoder(world.target, world.proposer(drafter), DraftShape.parse(shape))
    decoder.verifier = second_chance
    assert world.p_value(decoder, FULL) < LEVEL
