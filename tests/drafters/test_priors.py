"""What a drafter does before its first step."""

import pytest
import tiny
import torch

from specalign.data.example import Example
from specalign.drafters.methods.dspark.proposer import BlockProposer

FULL = {"vocab_size": None}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Its layers add little, so that its states still show their tokens, as a trained model's early ones do."""
    sizes = {"hidden_size": 128, "head_dim": 64, "num_key_value_heads": 4, "initializer_range": 0.02}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e5}}
    return tiny.load(tiny.make_model(tmp_path_factory.mktemp("priors"), **sizes, **rope))


def said_twice(seed, count=12):
    texts = (torch.randperm(tiny.NUM_TOKENS, generator=torch.Generator().manual_seed(seed + i)) for i in range(count))
    return [
        Example(i, "train", "", text[:30].tolist() * 2, [0] * 31 + [1] * 29, "length") for i, text in enumerate(texts)
    ]


def test_eagle_starts_out_copying_from_the_text(target):
    def accepted(init):
        trainer, _ = tiny.make_trainer("eagle3", target, said_twice(0), None, FULL | {"init": init})
        return trainer.validate(said_twice(100), 1).acceptance_by_position[0]

    assert accepted("fitted") > 0.5 and accepted("random") < 0.05


def test_dspark_starts_out_reading_the_nearest_features(target):
    ids = said_twice(100)[0].input_ids[:30]

    def sensitivity(init, back):
        module = tiny.make_trainer("dflash", target, said_twice(0), None, {"init": init})[0].module
        changed = [*ids[: 20 - back], ids[-1], *ids[21 - back :]]
        before, after = (
            tiny.forced_logits(BlockProposer(module, target), target, text, [20], 1) for text in (ids, changed)
        )
        return (before - after).std()

    assert sensitivity("fitted", 1) > 3 * sensitivity("fitted", 12)
    assert sensitivity("random", 1) < 2 * sensitivity("random", 12)


@pytest.mark.parametrize("is_trained", [False, True])
def test_eagles_head_moves_only_if_asked(zoo, tmp_path, is_trained):
    target, options = zoo.target("llama"), {"train_head": is_trained}
    module = tiny.train(tmp_path, "eagle3", target, zoo.rows("llama"), steps=2, method_options=options)[0].module
    assert torch.equal(module.lm_head.weight, target.head.lm_head_weight[module.token_ids]) != is_trained
