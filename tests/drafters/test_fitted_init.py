"""Tests what a drafter's initial weights can do before any training."""

import pytest
import tiny
import torch

from specalign.data.example import Example
from specalign.drafters.methods.dspark.proposer import BlockProposer

FULL_VOCABULARY = {"vocab_size": None}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Makes a target whose hidden states still show their tokens, as a trained model's early ones do."""
    sizes = {"hidden_size": 128, "head_dim": 64, "num_key_value_heads": 4, "initializer_range": 0.02}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e5}}
    return tiny.load(tiny.make_model(tmp_path_factory.mktemp("fitted"), **sizes, **rope))


def repeated_texts(seed, count=12):
    """Returns examples whose answer repeats the 30 random tokens of their prompt."""
    examples = []
    for index in range(count):
        generator = torch.Generator().manual_seed(seed + index)
        text = torch.randperm(tiny.NUM_TOKENS, generator=generator)[:30].tolist()
        loss_mask = [0] * 31 + [1] * 29
        examples.append(Example(index, "train", "", text * 2, loss_mask, "length"))
    return examples


def test_eagle_starts_out_copying_from_the_text(target):
    def acceptance_rate(init):
        trainer, _ = tiny.make_trainer("eagle3", target, repeated_texts(0), None, FULL_VOCABULARY | {"init": init})
        return trainer.validate(repeated_texts(100), 1).acceptance_by_position[0]

    assert acceptance_rate("fitted") > 0.5
    assert acceptance_rate("random") < 0.05


def test_dspark_starts_out_reading_the_nearest_hidden_states(target):
    ids = repeated_texts(100)[0].input_ids[:30]

    def sensitivity(init, back):
        """Measures how far the logits move when the token `back` positions before the anchor changes."""
        module = tiny.make_trainer("dflash", target, repeated_texts(0), None, {"init": init})[0].module
        changed = [*ids[: 20 - back], ids[-1], *ids[21 - back :]]
        before = tiny.forced_logits(BlockProposer(module, target), target, ids, [20], 1)
        after = tiny.forced_logits(BlockProposer(module, target), target, changed, [20], 1)
        return (before - after).std()

    assert sensitivity("fitted", 1) > 3 * sensitivity("fitted", 12)
    assert sensitivity("random", 1) < 2 * sensitivity("random", 12)


@pytest.mark.parametrize("is_trained", [False, True])
def test_eagles_lm_head_is_trained_only_if_asked(zoo, tmp_path, is_trained):
    target = zoo.target("llama")
    options = {"train_head": is_trained}
    module = tiny.train(tmp_path, "eagle3", target, zoo.rows("llama"), steps=2, method_options=options)[0].module
    assert torch.equal(module.lm_head.weight, target.head.lm_head_weight[module.token_ids]) != is_trained
