"""Tests the auxiliary loss on the target's final hidden states."""

import pytest
import tiny
import torch

from specalign.data.batches import make_batch
from specalign.drafters.common import scaling
from specalign.target.hidden_states import FINAL_LAYER_ID


def trainer_with(zoo, drafter="eagle3", start=None, **options):
    return tiny.make_trainer(drafter, zoo.target("llama"), zoo.rows("llama"), None, options, start, max_steps=12)


@pytest.mark.parametrize("drafter", ["eagle3", "dspark", "dflash2"])
def test_it_is_added_to_the_loss_and_a_larger_weight_lowers_it_more(zoo, drafter):
    def metrics(weight):
        trainer, schedule = trainer_with(zoo, drafter, state_regression=weight)
        return [metrics for _, metrics in trainer.steps(zoo.rows("llama"), schedule)]

    off, weak, strong = metrics(0), metrics(0.01), metrics(50)

    assert "regression" not in off[0]
    assert strong[0]["loss"] == pytest.approx(off[0]["loss"] + 50 * strong[0]["regression"], rel=1e-4)
    assert strong[-1]["regression"] < 0.95 * weak[-1]["regression"]


def test_it_is_zero_for_the_targets_states_and_one_for_zeros(zoo):
    trainer, _ = trainer_with(zoo)
    batch = make_batch(zoo.rows("llama"), trainer.module.aux_layer_ids, trainer.source)
    states = batch.at_labels(batch.hidden_states[FINAL_LAYER_ID])[None]
    weights = torch.full(states.shape[:2], 1 / states.shape[1])
    output = trainer._outcome(batch, trainer._base_context)

    def regression(head_inputs):
        return float(trainer.module.state_regression.add_to(output, batch, head_inputs, weights).terms["regression"])

    assert regression(states) == 0
    assert regression(0 * states) == pytest.approx(1, rel=1e-3)


def test_by_default_it_needs_a_new_drafter_the_targets_head_and_a_small_corpus(zoo, monkeypatch):
    def is_on(**options):
        return trainer_with(zoo, **options)[0].module.state_regression is not None

    start = zoo.trained("llama", "eagle3")[1]
    assert is_on()
    assert not is_on(train_head=True)
    assert not is_on(start=start) and is_on(start=start, state_regression=1)

    monkeypatch.setattr(scaling, "MEDIUM_CORPUS", 10)
    assert not is_on()


@pytest.mark.parametrize("drafter", ["eagle3", "dspark"])
def test_the_validation_loss_is_the_same_under_any_weights(zoo, drafter):
    plain, weighted = (
        trainer_with(zoo, drafter, **options)[0].validate(zoo.rows("llama"), 3)
        for options in ({"state_regression": 0, "unreached_weight": 1}, {})
    )
    assert plain.loss == weighted.loss
