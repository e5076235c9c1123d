from dataclasses import replace

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from specalign import UserError
from specalign.data.example import Example
from specalign.data.hidden_state_source import StoredHiddenStates
from specalign.data.hidden_state_store import HiddenStateStore, write_hidden_states
from specalign.target.hidden_states import FINAL_LAYER_ID


@pytest.fixture
def rows(zoo):
    return [row.truncated(len(row.input_ids) - 5 * index) for index, row in enumerate(zoo.rows("llama"))]


def make(zoo, drafter, rows, **settings):
    options = {"feature_noise": 0.0} if drafter == "eagle1" else {}
    settings = {"max_steps": 4, "learning_rate": 1e-3} | settings
    return tiny.make_trainer(drafter, zoo.target("llama"), rows, zoo.draft("llama"), options, **settings)


def curve(trainer, schedule, rows):
    return [metrics[key] for _, metrics in trainer.steps(rows, schedule) for key in ("loss", "grad_norm")]


@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
def test_accumulation_and_chunking_equal_one_large_batch(zoo, rows, drafter):
    whole = curve(*make(zoo, drafter, rows, batch_size=3), rows)
    split = curve(*make(zoo, drafter, rows, batch_size=1, accumulation_steps=3, loss_chunk_size=5), rows)
    assert split == pytest.approx(whole, rel=1e-4)


@pytest.mark.parametrize("drafter", ["distill", "medusa", "eagle3"])
def test_cached_features_give_the_same_loss_with_no_target_pass(zoo, rows, tmp_path, drafter):
    target, passes = zoo.target("llama"), []
    answers = tiny.answer_batch(target, [row.prompt_ids for row in rows], 24, aux_layer_ids=[1, 2, 3, FINAL_LAYER_ID])
    for index, answer in enumerate(answers):
        write_hidden_states(tmp_path, index, answer.hidden_states)
    online = curve(*make(zoo, drafter, rows), rows)
    trainer, schedule = make(zoo, drafter, rows)
    trainer.source = StoredHiddenStates(HiddenStateStore(tmp_path), fallback=trainer.source)
    with target.model.register_forward_pre_hook(lambda *_: passes.append(1)):
        assert curve(trainer, schedule, rows) == pytest.approx(online, rel=1e-4)
    assert not passes


@pytest.mark.parametrize("loss", ["kl", "reverse_kl", "tv", "lk_log", "lk_mix", "ce"])
@pytest.mark.parametrize("drafter", ["distill", "medusa", "eagle3", "dspark"])
def test_every_loss_trains_every_method_on_a_sampled_vocabulary(zoo, rows, drafter, loss):
    common = drafter, zoo.target("llama"), rows, zoo.draft("llama"), {"loss": loss}
    trainer, schedule = tiny.make_trainer(*common, max_steps=5, loss_vocab_size=100)
    before = trainer.validate(rows, 3).loss
    assert curve(trainer, schedule, rows)[0] != before > trainer.validate(rows, 3).loss


def test_the_feature_cache_survives_damage(tmp_path, caplog):
    for row_id in range(2):
        write_hidden_states(tmp_path, row_id, {FINAL_LAYER_ID: torch.ones(10, 100)})
    min(tmp_path.iterdir()).write_bytes(b"torn")
    assert [HiddenStateStore(tmp_path).has(row_id, [FINAL_LAYER_ID]) for row_id in range(2)] == [False, True]
    assert "recomputed" in caplog.text


@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
def test_one_token_rows_give_a_finite_loss(zoo, drafter):
    rows = tiny.answered(zoo.target("llama"), [[5], [9, 4]], length=1)
    trainer, schedule = make(zoo, drafter, rows, batch_size=1)
    assert torch.tensor(curve(trainer, schedule, rows)).isfinite().all()
    assert trainer.validate(rows, 3).accepted_length == 1


def poisoned(trainer, steps):
    objective, calls = trainer.method.loss, iter(range(1, 100))

    def with_nan(module, batch, context):
        if next(calls) in steps:
            batch.hidden_states[FINAL_LAYER_ID][0] = torch.nan
        return objective(module, batch, context)

    trainer.method.loss = with_nan


def test_a_nan_step_is_skipped_and_counted(zoo, rows):
    trainer, schedule = make(zoo, "eagle3", rows)
    poisoned(trainer, {2})
    history = [(trainer.module.fc.weight.clone(), metrics) for _, metrics in trainer.steps(rows, schedule)]
    weights, metrics = zip(*history, strict=True)
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[1], weights[2])
    assert weights[3].isfinite().all() and [m["skipped_steps"] for m in metrics] == [0, 1, 1, 1]


def test_repeated_nans_end_the_run(zoo, rows):
    trainer, schedule = make(zoo, "medusa", rows, max_steps=20)
    poisoned(trainer, range(3, 100))
    with pytest.raises(UserError, match="5 steps in a row"):
        list(trainer.steps(rows, schedule))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
def test_bf16_keeps_fp32_master_weights_that_all_move(zoo, rows, drafter, dtype):
    target = tiny.load(zoo.folder("llama"), dtype=dtype)
    settings = {"precision": "bf16", "learning_rate": 1e-4, "max_steps": 2}
    trainer, schedule = tiny.make_trainer(drafter, target, rows, zoo.draft("llama"), **settings)
    before = {name: p.clone() for name, p in trainer.module.named_parameters() if p.requires_grad}
    list(trainer.steps(rows, schedule))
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
def test_epochs_may_be_fractions(zoo, rows, epochs, num_steps):
    _, schedule = make(zoo, "medusa", rows, max_steps=None, epochs=epochs, batch_size=1)
    seen = [row for step in range(1, schedule.num_steps + 1) for row in schedule.rows(step)]
    assert len(seen) == num_steps and len(set(seen)) == min(num_steps, len(rows))


def test_epochs_repeat_to_reach_max_steps(zoo, rows):
    _, schedule = make(zoo, "medusa", rows, batch_size=3, max_steps=7, save_every=3)
    for first in (1, 3, 5):
        assert sorted(schedule.rows(first) + schedule.rows(first + 1)) == [0, 1, 2, 3]
    assert [step for step in range(1, 8) if schedule.saves_at(step)] == [3, 6, 7]
    rates = [schedule.learning_rate(step) for step in range(1, 8)]
    assert max(rates) == 1e-3 and 0 < rates[-1] < 2e-4


@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_packing_checkpointing_and_attention_blocks_change_no_loss(zoo, family, drafter, monkeypatch):
    rows = [row.truncated(len(row.input_ids) - 5 * index) for index, row in enumerate(zoo.rows(family))]
    common = drafter, zoo.target(family), rows, zoo.draft(family)
    trainer, schedule = tiny.make_trainer(*common, max_steps=3, learning_rate=1e-3)
    expected, validation = curve(trainer, schedule, rows), trainer.validate(rows, 3)
    monkeypatch.setattr("specalign.drafters.common.anchors.BLOCK_ANCHORS", 7)
    saving = {"packing": True, "max_length": 60, "gradient_checkpointing": True}
    trainer, schedule = tiny.make_trainer(*common, max_steps=3, learning_rate=1e-3, **saving)
    assert 1 < len(trainer._batch(rows).lines) < len(rows)
    assert curve(trainer, schedule, rows) == pytest.approx(expected, rel=1e-4)
    assert trainer.validate(rows, 3) == replace(validation, loss=pytest.approx(validation.loss, rel=1e-4))


def test_a_model_that_would_attend_across_rows_refuses_packing(rows, tmp_path):
    with pytest.raises(UserError, match=r"train\.packing=false"):
        tiny.make_trainer("medusa", tiny.load(tiny.make_model(tmp_path, "bloom")), rows, packing=True)


class Sizes(TorchDispatchMode):
    """The largest tensor that any op makes, and the bytes kept for the backward pass."""

    def __init__(self):
        super().__init__()
        self.largest, self.saved = 0, {}

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result = op(*arguments, **options or {})
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result

    def keep(self, tensor):
        self.saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def of(self, trainer, schedule, rows):
        with self, torch.autograd.graph.saved_tensors_hooks(self.keep, lambda tensor: tensor):
            assert torch.tensor(curve(trainer, schedule, rows)).isfinite().all()
        return self.largest, sum(self.saved.values())


@pytest.mark.slow
def test_a_row_of_8000_tokens_builds_nothing_of_its_length_squared(tmp_path):
    sizes = {"hidden_size": 16, "head_dim": 8, "num_attention_heads": 2, "intermediate_size": 16}
    target = tiny.load(tiny.make_model(tmp_path, max_position_embeddings=8192, num_hidden_layers=2, **sizes))
    rows = [Example(0, "train", "", torch.randint(3, 99, (8000,)).tolist(), [0] * 10 + [1] * 7990, "length")]
    options = {"method_options": {"unroll_steps": 3, "vocab_size": 20}, "max_steps": 1, "max_length": 8000}
    largest, saved = Sizes().of(*tiny.make_trainer("eagle3", target, rows, **options), rows)
    assert largest < 8000**2 / 10 and saved < 8000**2


@pytest.mark.parametrize("drafter", ["distill", "eagle3", "dspark"])
def test_gradient_checkpointing_keeps_less(zoo, rows, drafter):
    usual, recomputing = (make(zoo, drafter, rows, max_steps=1, gradient_checkpointing=on) for on in (False, True))
    assert Sizes().of(*recomputing, rows)[1] < 0.9 * Sizes().of(*usual, rows)[1]


def test_nans_that_keep_coming_end_the_run_too(zoo, rows):
    trainer, schedule = make(zoo, "medusa", rows, max_steps=30)
    poisoned(trainer, range(2, 100, 2))
    with pytest.raises(UserError, match="6 of 12 steps"):
        list(trainer.steps(rows, schedule))
