"""The training loop: accumulation, precision, skipped steps, the schedule, packing and memory."""

from dataclasses import replace

import pytest
import tiny
import torch

from specalign import UserError
from specalign.data.hidden_state_source import StoredHiddenStates
from specalign.data.hidden_state_store import HiddenStateStore, HiddenStateWriter
from specalign.target.hidden_states import FINAL_LAYER_ID


@pytest.fixture
def examples(zoo):
    return [example.truncated(len(example.input_ids) - 5 * index) for index, example in enumerate(zoo.rows("llama"))]


def make_trainer(zoo, drafter, examples, **settings):
    options = {"feature_noise": 0.0} if drafter == "eagle1" else {}
    settings = {"max_steps": 4, "learning_rate": 1e-3} | settings
    return tiny.make_trainer(drafter, zoo.target("llama"), examples, zoo.draft("llama"), options, **settings)


def losses_and_norms(trainer, schedule, examples):
    return [metrics[key] for _, metrics in trainer.steps(examples, schedule) for key in ("loss", "grad_norm")]


@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
def test_accumulation_and_chunking_equal_one_large_batch(zoo, examples, drafter):
    whole = losses_and_norms(*make_trainer(zoo, drafter, examples, batch_size=3), examples)
    split = losses_and_norms(
        *make_trainer(zoo, drafter, examples, batch_size=1, accumulation_steps=3, loss_chunk_size=5), examples
    )
    assert split == pytest.approx(whole, rel=1e-4)


@pytest.mark.parametrize("drafter", ["distill", "medusa", "eagle3"])
def test_stored_hidden_states_give_the_same_loss_with_no_target_pass(zoo, examples, tmp_path, drafter):
    target = zoo.target("llama")
    passes = []
    answers = tiny.answer_batch(
        target, [example.prompt_ids for example in examples], 24, aux_layer_ids=[1, 2, 3, FINAL_LAYER_ID]
    )
    writer = HiddenStateWriter(tmp_path)
    for example, answer in zip(examples, answers, strict=True):
        writer.append(example.row_id, example.prompt_ids + answer.token_ids[:-1], answer.hidden_states)
    online = losses_and_norms(*make_trainer(zoo, drafter, examples), examples)
    trainer, schedule = make_trainer(zoo, drafter, examples)
    trainer.source = StoredHiddenStates(HiddenStateStore(tmp_path), fallback=trainer.source)
    with target.model.register_forward_pre_hook(lambda *_: passes.append(1)):
        assert losses_and_norms(trainer, schedule, examples) == pytest.approx(online, rel=1e-4)
    assert not passes


@pytest.mark.parametrize("loss", ["kl", "reverse_kl", "tv", "lk_log", "lk_mix", "ce"])
@pytest.mark.parametrize("drafter", ["distill", "medusa", "eagle3", "dspark"])
def test_every_loss_trains_every_method_on_a_sampled_vocabulary(zoo, examples, drafter, loss):
    trainer, schedule = tiny.make_trainer(
        drafter, zoo.target("llama"), examples, zoo.draft("llama"), {"loss": loss}, max_steps=5, loss_vocab_size=100
    )
    before = trainer.validate(examples, 3).loss
    assert losses_and_norms(trainer, schedule, examples)[0] != before > trainer.validate(examples, 3).loss


@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
def test_one_token_examples_give_a_finite_loss(zoo, drafter):
    examples = tiny.answered(zoo.target("llama"), [[5], [9, 4]], length=1)
    trainer, schedule = make_trainer(zoo, drafter, examples, batch_size=1)
    assert torch.tensor(losses_and_norms(trainer, schedule, examples)).isfinite().all()
    assert trainer.validate(examples, 3).accepted_length == 1


def inject_nan(trainer, steps):
    """Makes the hidden states NaN in the given steps."""
    objective = trainer.method.loss
    calls = iter(range(1, 100))

    def with_nan(module, batch, context):
        if next(calls) in steps:
            batch.hidden_states[FINAL_LAYER_ID][0] = torch.nan
        return objective(module, batch, context)

    trainer.method.loss = with_nan


def test_a_nan_step_is_skipped_and_counted(zoo, examples):
    trainer, schedule = make_trainer(zoo, "eagle3", examples)
    inject_nan(trainer, {2})
    history = [(trainer.module.fc.weight.clone(), metrics) for _, metrics in trainer.steps(examples, schedule)]
    weights, metrics = zip(*history, strict=True)
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[1], weights[2])
    assert weights[3].isfinite().all() and [m["skipped_steps"] for m in metrics] == [0, 1, 1, 1]


def test_repeated_nans_end_the_run(zoo, examples):
    trainer, schedule = make_trainer(zoo, "medusa", examples, max_steps=20)
    inject_nan(trainer, range(3, 100))
    with pytest.raises(UserError, match="5 steps in a row"):
        list(trainer.steps(examples, schedule))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
def test_bf16_keeps_fp32_master_weights_that_all_move(zoo, examples, drafter, dtype):
    target = tiny.load(zoo.folder("llama"), dtype=dtype)
    settings = {"precision": "bf16", "learning_rate": 1e-4, "max_steps": 2}
    trainer, schedule = tiny.make_trainer(drafter, target, examples, zoo.draft("llama"), **settings)
    before = {name: p.clone() for name, p in trainer.module.named_parameters() if p.requires_grad}
    list(trainer.steps(examples, schedule))
    for name, old in before.items():
        new = trainer.module.get_parameter(name)
        # An embedding moves only in the rows of the tokens that it has read.
        assert new.dtype == torch.float32 and (new != old).float().mean() > (0.1 if "markov_w1" in name else 0.9), name


@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
def test_the_target_is_never_trained(zoo, drafter):
    trainer, _ = zoo.trained("llama", drafter)
    assert not any(p.requires_grad or p.grad is not None for p in zoo.target("llama").model.parameters())
    torch.testing.assert_close(trainer.target.lm_head_weight, zoo.reference("llama").lm_head.weight, rtol=0, atol=0)


@pytest.mark.parametrize(("epochs", "num_steps"), [(0.01, 1), (0.5, 2), (1.5, 6)])
def test_epochs_may_be_fractions(zoo, examples, epochs, num_steps):
    _, schedule = make_trainer(zoo, "medusa", examples, max_steps=None, epochs=epochs, batch_size=1)
    seen = [index for step in range(1, schedule.num_steps + 1) for index in schedule.rows(step)]
    assert len(seen) == num_steps and len(set(seen)) == min(num_steps, len(examples))


def test_epochs_repeat_to_reach_max_steps(zoo, examples):
    _, schedule = make_trainer(zoo, "medusa", examples, batch_size=3, max_steps=7, save_every=3)
    for first in (1, 3, 5):
        assert sorted(schedule.rows(first) + schedule.rows(first + 1)) == [0, 1, 2, 3]
    assert [step for step in range(1, 8) if schedule.saves_at(step)] == [3, 6, 7]
    rates = [schedule.learning_rate(step) for step in range(1, 8)]
    assert max(rates) == 1e-3 and 0 < rates[-1] < 2e-4


@pytest.mark.sample(7)
@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_packing_checkpointing_and_attention_blocks_change_no_loss(zoo, family, drafter, monkeypatch):
    examples = [example.truncated(len(example.input_ids) - 5 * index) for index, example in enumerate(zoo.rows(family))]
    target = zoo.target(family)
    draft = zoo.draft(family)
    trainer, schedule = tiny.make_trainer(drafter, target, examples, draft, max_steps=3, learning_rate=1e-3)
    expected = losses_and_norms(trainer, schedule, examples)
    validation = trainer.validate(examples, 3)

    monkeypatch.setattr("specalign.kernels.anchor_inputs.BLOCK_ANCHORS", 7)
    saving = {"packing": True, "max_length": 60, "gradient_checkpointing": True}
    trainer, schedule = tiny.make_trainer(drafter, target, examples, draft, max_steps=3, learning_rate=1e-3, **saving)
    assert 1 < len(trainer._make_batch(examples).rows) < len(examples)
    assert losses_and_norms(trainer, schedule, examples) == pytest.approx(expected, rel=1e-4)
    assert trainer.validate(examples, 3) == replace(validation, loss=pytest.approx(validation.loss, rel=1e-4))


def test_a_model_that_would_attend_across_examples_refuses_packing(examples, tmp_path):
    with pytest.raises(UserError, match=r"train\.packing=false"):
        tiny.make_trainer("medusa", tiny.load(tiny.make_model(tmp_path, "bloom")), examples, packing=True)


@pytest.mark.parametrize("drafter", ["distill", "eagle3", "dspark"])
def test_gradient_checkpointing_keeps_less(zoo, examples, drafter):
    def saved_bytes(**settings):
        trainer, schedule = make_trainer(zoo, drafter, examples, max_steps=1, **settings)
        sizes = {}

        def keep(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            losses_and_norms(trainer, schedule, examples)
        return sum(sizes.values())

    assert saved_bytes(gradient_checkpointing=True) < 0.9 * saved_bytes(gradient_checkpointing=False)


def test_nans_that_keep_coming_end_the_run_too(zoo, examples):
    trainer, schedule = make_trainer(zoo, "medusa", examples, max_steps=30)
    inject_nan(trainer, range(2, 100, 2))
    with pytest.raises(UserError, match="6 of 12 steps"):
        list(trainer.steps(examples, schedule))
