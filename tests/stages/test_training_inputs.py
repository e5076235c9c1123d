"""How often a command loads and runs the target to train its drafters."""

import itertools
import os
import signal

import pytest
import runs
import tiny
import torch

from specalign import UserError
from specalign.data.hidden_state_source import ModelHiddenStates
from specalign.training.loop import Trainer
from specalign.utils.signals import Stopped

MLP_SHAPE = (96, 64)  # only the tiny target's decoder layers have a weight of this shape


@pytest.fixture
def settings(zoo, tmp_path):
    return [
        f"target.model={zoo.folder('llama')}",
        f"data.path={tiny.write_prompts(tmp_path / 'data.jsonl', count=10)}",
        "generate.max_new_tokens=6",
        "train.num_checkpoints=1",
        "medusa.epochs=3",
        "eagle.epochs=2",
    ]


@pytest.fixture
def batches(monkeypatch):
    """Collects each batch that the target computes hidden states for."""
    layouts = []
    read = ModelHiddenStates.read
    monkeypatch.setattr(ModelHiddenStates, "read", lambda *arguments: layouts.append(arguments[1]) or read(*arguments))
    return layouts


def test_drafters_share_the_targets_passes_and_end_as_they_would_alone(settings, batches, tmp_path, monkeypatch):
    monkeypatch.setattr("specalign.stages.building.export", lambda *_: None)
    settings += ["stage=export", "methods=[eagle,medusa]", "corpus.feature_cache_gb=0"]

    tiny.command(f"run_dir={tmp_path}/alone", *settings, "train.together=false")
    num_alone = len(batches)
    batches.clear()
    tiny.command(f"run_dir={tmp_path}/together", *settings, "tracker=wandb")
    assert runs.steps(tmp_path / "alone", "eagle") == [4] and len(batches) == num_alone - 4
    assert [len(runs.curve(tmp_path / "together", name)) for name in ("eagle", "medusa")] == [4, 6]
    torch.testing.assert_close(runs.weights(tmp_path / "together"), runs.weights(tmp_path / "alone"), rtol=0, atol=0)


def test_a_signal_saves_every_drafter_that_trains_together(settings, tmp_path, monkeypatch):
    monkeypatch.setattr("specalign.stages.building.evaluate", lambda *_, **__: None)
    monkeypatch.setattr("specalign.stages.building.export", lambda *_: None)
    monkeypatch.setattr("specalign.stages.pipeline.print_closing_lines", lambda *_: None)
    settings += ["methods=[eagle,medusa]", "train.together=true"]
    tiny.command(f"run_dir={tmp_path}/whole", *settings)

    def record_and_signal(trainer, step, is_skipped, record=Trainer._record_step):
        record(trainer, step, is_skipped)
        if step == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Trainer, "_record_step", record_and_signal)
        tiny.command(f"run_dir={tmp_path}/stopped", *settings)
    assert [runs.steps(tmp_path / "stopped", name) for name in ("eagle", "medusa")] == [[3], [2]]

    tiny.command(f"run_dir={tmp_path}/stopped", *settings)
    resumed = runs.weights(tmp_path / "stopped")
    assert all(torch.equal(resumed[key], tensor) for key, tensor in runs.weights(tmp_path / "whole").items())


@pytest.mark.parametrize("is_pre_empted", [False, True])
def test_training_is_saved_when_its_server_fails(settings, tmp_path, monkeypatch, is_pre_empted):
    waits = itertools.count(1)

    def fail_in_the_third_step(*_):
        if next(waits) == 3:
            if is_pre_empted:
                os.kill(os.getpid(), signal.SIGTERM)
            raise UserError("the server has stopped")

    monkeypatch.setattr(ModelHiddenStates, "wait", fail_in_the_third_step)
    with pytest.raises(Stopped if is_pre_empted else UserError):
        tiny.command(f"run_dir={tmp_path}", *settings, "stage=medusa", "corpus.feature_cache_gb=0")
    assert runs.steps(tmp_path, "medusa") == [2]


def test_with_every_state_stored_the_layers_are_loaded_only_after_damage(settings, tmp_path):
    settings += [f"run_dir={tmp_path}", "stage=medusa"]
    tiny.command(*settings, "name=first")
    with tiny.loaded_shapes() as shapes:
        tiny.command(*settings, "name=stored")
    assert MLP_SHAPE not in shapes

    (data_file,) = tmp_path.glob("corpus/features/*.data")
    data_file.write_bytes(bytes(data_file.stat().st_size))
    with tiny.loaded_shapes() as shapes:
        tiny.command(*settings, "name=damaged")
    assert MLP_SHAPE in shapes

    first, stored, damaged = (
        runs.manifest(tmp_path, name)["validation"]["loss"] for name in ("first", "stored", "damaged")
    )
    assert stored == first == pytest.approx(damaged, rel=1e-4)


def test_rows_that_are_cut_are_counted(settings, tmp_path, caplog):
    tiny.command(f"run_dir={tmp_path}", *settings, "stage=medusa", "train.max_length=37")
    assert "train row(s) are cut to 37 tokens, and lose" in caplog.text
