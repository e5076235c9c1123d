"""Damages what a run has stored, and checks that it is noticed before it is used."""

import shutil

import pytest
import runs
import tiny
import torch

from specalign import UserError
from specalign.data.corpus import Corpus
from specalign.training.loop import Trainer
from specalign.utils.files import hidden_sibling

TRAIN = ["stage=medusa", "train.max_steps=6", "train.num_checkpoints=1", "train.batch_size=2"]


@pytest.fixture(scope="module")
def finished(zoo, tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    data = tiny.write_prompts(root / "data.jsonl")
    settings = [f"target.model={zoo.folder('llama')}", f"data.path={data}", "generate.max_new_tokens=8"]
    tiny.command(f"run_dir={root}/run", *settings, *TRAIN)
    tiny.command(f"run_dir={root}/run", "stage=export")
    return root / "run"


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zero_a_block(path):
    content = bytearray(path.read_bytes())
    middle = len(content) // 2
    content[middle : middle + 512] = bytes(512)
    path.write_bytes(content)


@pytest.mark.parametrize(("damage", "has_checksums"), [(cut_in_half, True), (zero_a_block, True), (cut_in_half, False)])
def test_a_damaged_export_is_mended_by_the_command_that_the_error_gives(run, damage, has_checksums):
    export = run / "export" / "medusa"
    original = (export / "model.safetensors").read_bytes()
    damage(export / "model.safetensors")
    if not has_checksums:
        tiny.edit_json(export / "specalign.json", checksums="drop")

    with pytest.raises(UserError, match=r"model\.safetensors changed.*overwrite=true"):
        tiny.command(f"run_dir={run}", "stage=export")
    tiny.command(f"run_dir={run}", "stage=export", "overwrite=true")
    assert (export / "model.safetensors").read_bytes() == original


def test_the_next_export_removes_what_a_killed_one_left(run):
    own, others = (hidden_sibling(run / "export" / name) for name in ("medusa", "medusa.2"))
    shutil.copytree(run / "export" / "medusa", own)
    others.mkdir()  # another command may be writing it
    tiny.command(f"run_dir={run}", "stage=export")
    assert sorted((run / "export").glob(".*")) == [others]


def test_a_damaged_copy_of_the_corpus_is_written_again(run):
    expected = list(Corpus(run / "corpus").examples("train"))
    path = run / "corpus" / "rows.arrow"
    original = path.read_bytes()
    zero_a_block(path)
    assert list(Corpus(run / "corpus").examples("train")) == expected
    assert path.read_bytes() == original


@pytest.mark.parametrize("fault", ["zeroed", "deleted while training"])
def test_a_lost_cache_gives_the_same_weights(run, finished, fault, monkeypatch):
    shutil.rmtree(run / "checkpoints")
    cache = run / "corpus" / "features"
    if fault == "zeroed":
        zero_a_block(max(cache.iterdir(), key=lambda path: path.stat().st_size))
    else:
        step = Trainer._accumulate

        def delete_and_step(*arguments):
            shutil.rmtree(cache, ignore_errors=True)
            return step(*arguments)

        monkeypatch.setattr(Trainer, "_accumulate", delete_and_step)

    tiny.command(f"run_dir={run}", *TRAIN)
    assert cache.exists() == (fault == "zeroed")
    torch.testing.assert_close(runs.weights(run), runs.weights(finished), atol=1e-3, rtol=0)
