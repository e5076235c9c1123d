"""Tests the trees that a draft model drafts for a single sequence on a CPU."""

import pytest
import tiny
import torch

from specalign.decoding.loop import Decoder
from specalign.decoding.policies.cost_model import CostModel, DraftCost, TargetCost
from specalign.decoding.policies.host_tree import HostTreeBuilder
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.common.draft_model_proposer import DraftModelProposer
from specalign.target.runner import ModelRunner

LENGTH = 30
# Nodes and levels are nearly free, so the trees are wide and deep.
COSTS = CostModel(TargetCost([1, 12, 64], [1, 1.05, 6]), [DraftCost(0.01, 0.01, 0.001)])


def decoder_with_a_noisy_copy(zoo, family, shape, layers="auto"):
    draft = tiny.load(zoo.folder(family), layers=layers)
    weight = draft.model.model.norm.weight
    weight += 0.3 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return Decoder(zoo.target(family), DraftModelProposer(draft), DraftShape.parse(shape), costs=COSTS)


@pytest.mark.parametrize(("family", "layers"), [("llama", "auto"), ("llama", "stock"), ("gemma2", "auto")])
@pytest.mark.parametrize("shape", ["auto", "auto+lookup"])
def test_every_node_has_the_logits_of_its_own_text(zoo, monkeypatch, family, layers, shape):
    """A wrong mask or a stale cache entry would cost only speed, and so pass every test of the output."""
    monkeypatch.setattr(ModelRunner, "reads_are_free", True)
    decoder = decoder_with_a_noisy_copy(zoo, family, shape, layers)
    prompt = zoo.rows(family)[0].prompt_ids
    logits_by_text = {}
    widths = set()
    texts = []
    plan = decoder.policy.plan
    add_level = HostTreeBuilder.add_level

    def record_text(batch):
        texts[:] = [tuple(batch.sequences[0].token_ids)]
        return plan(batch)

    def record_level(builder, logits, target_ids):
        logits_by_text.update(zip(texts, logits, strict=True))
        widths.add(len(logits))
        if expanded := add_level(builder, logits, target_ids):
            tokens, parents = (values[0].tolist() for values in expanded)
            texts[:] = [(*texts[parent], token) for token, parent in zip(tokens, parents, strict=True)]
        return expanded

    monkeypatch.setattr(decoder.policy, "plan", record_text)
    monkeypatch.setattr(HostTreeBuilder, "add_level", record_level)
    output = decoder.decode(prompt, LENGTH, SamplingParams())

    assert output.token_ids == tiny.reference_answer(zoo.reference(family), prompt, LENGTH, eos_token_id=None)
    assert max(widths) > 1 and max(round_.accepted for round_ in output.rounds) > 1
    draft = decoder.policy.proposers[0].draft
    for text, logits in list(logits_by_text.items())[::3]:
        torch.testing.assert_close(logits, draft(torch.tensor([text])).logits[0, -1], atol=1e-3, rtol=1e-4)


@tiny.needs_x86
def test_sampling_through_trees_gives_the_seeded_tokens_of_plain_decoding(zoo):
    decoder = decoder_with_a_noisy_copy(zoo, "llama", "auto")
    # A sampled request otherwise gets a tree only in the rounds in which lookup is confident.
    decoder.policy.proposers[0].can_sample_chains = False
    prompt = zoo.rows("llama")[0].prompt_ids
    sampling = SamplingParams(0.7)

    for seed in range(3):
        output = decoder.decode(prompt, LENGTH, sampling, seed=seed)
        assert output.token_ids == Decoder(decoder.target).decode(prompt, LENGTH, sampling, seed=seed).token_ids
        assert any(round_.accepted for round_ in output.rounds)
