"""Checks that more prompts extend a corpus, and that a drafter continues on it or on a new target's answers."""

import json
import shutil

import pytest
import runs
import tiny
import torch
from safetensors.torch import load_file, save_file

from specalign import UserError
from specalign.data import corpus as corpus_module
from specalign.data.corpus import Corpus
from specalign.data.hidden_state_store import HiddenStateStore
from specalign.data.journal import Journal
from specalign.generation.partial_corpus import PartialCorpus

SPLITS = ("train", "validation", "test")
SMALL = ["methods=[eagle]", "train.max_steps=4", "train.num_checkpoints=1", "eval.max_new_tokens=6", "eval.shapes=[]"]


def examples(run):
    corpus = Corpus(run / "corpus")
    return {example.row_id: example for split in SPLITS for example in corpus.examples(split)}


@pytest.fixture(scope="module")
def original(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    data = tiny.write_prompts(folder / "data.jsonl", 24)
    settings = [f"target.model={zoo.folder('llama')}", f"data.path={data}", "generate.max_new_tokens=8"]
    tiny.command(f"run_dir={folder}/run", *settings, "data.held_out_fraction=0.2", *SMALL)
    return folder / "run"


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.fixture
def appended(run, tmp_path):
    """The settings of that run, with a third more rows in its file."""
    return [f"run_dir={run}", f"data.path={tiny.write_prompts(tmp_path / 'data.jsonl', 32)}", *SMALL]


@pytest.fixture
def answered(monkeypatch):
    """Collects the row id of every answer that is generated."""
    row_ids = []
    append = Journal.append
    monkeypatch.setattr(
        Journal, "append", lambda self, entries: (row_ids.extend(e.row_id for e in entries), append(self, entries))
    )
    return row_ids


def test_appending_a_third_more_rows_generates_only_those_and_continues_training(original, run, appended, answered):
    tiny.command(*appended)
    assert sorted(answered) == list(range(24, 32))

    before = examples(original)
    after = examples(run)
    assert {row_id: after[row_id] for row_id in before} == before
    assert {after[row_id].split for row_id in answered} == set(SPLITS)
    trained_on = [row_id for row_id, example in after.items() if example.split != "test"]
    assert HiddenStateStore(run / "corpus/features").has(trained_on, [2]).all()

    # Step 0 is the earlier drafter, whose checkpoint is kept.
    (earlier,) = (run / "earlier-checkpoints/eagle").glob("*/step-4")
    assert runs.steps(run, "eagle") == [0, 4]
    old_weights = load_file(original / "checkpoints/eagle/step-4/model.safetensors")
    torch.testing.assert_close(load_file(earlier / "model.safetensors"), old_weights, rtol=0, atol=0)
    torch.testing.assert_close(load_file(run / "checkpoints/eagle/step-0/model.safetensors"), old_weights)
    assert json.loads((run / "export/eagle/specalign.json").read_text())["corpus"] == Corpus(run / "corpus").id

    # The newest held-out prompts are evaluated first, and the same command then has nothing to do.
    assert runs.report(run)["prompts"][0]["row_id"] >= 24
    weights = runs.weights(run)
    tiny.command(*appended)
    assert len(answered) == 8
    torch.testing.assert_close(runs.weights(run), weights, rtol=0, atol=0)


def test_a_higher_max_rows_gives_the_answers_of_a_corpus_made_in_one_go(zoo, original, tmp_path, answered):
    settings = [f"run_dir={tmp_path}/run", "stage=generate", f"target.model={zoo.folder('llama')}"]
    settings += [f"data.path={original.parent}/data.jsonl", "generate.max_new_tokens=8"]
    for max_rows in (10, 11, "null"):
        tiny.command(*settings, f"data.max_rows={max_rows}")

    assert sorted(answered) == list(range(24))
    tokens = [{row_id: row.input_ids for row_id, row in examples(run).items()} for run in (original, tmp_path / "run")]
    assert tokens[0] == tokens[1]


def test_new_rows_may_stand_anywhere_and_a_repeated_prompt_keeps_its_split(original, run, tmp_path, answered):
    lines = (original.parent / "data.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "data.jsonl").write_text("".join(['{"prompt": "new"}\n', *lines[::-1], *lines]))
    tiny.command(f"run_dir={run}", "stage=generate", f"data.path={tmp_path}/data.jsonl")

    assert sorted(answered) == list(range(24, 49))
    assert len({(example.prompt_key, example.split) for example in examples(run).values()}) == 25


@pytest.mark.parametrize("change", ["lost row", "longer answers"])
def test_any_other_change_is_no_extension(run, appended, tmp_path, change):
    if change == "lost row":
        lines = (tmp_path / "data.jsonl").read_text().splitlines(keepends=True)
        (tmp_path / "data.jsonl").write_text("".join(lines[1:]))
    else:
        appended.append("generate.max_new_tokens=9")
    with pytest.raises(UserError, match="made with other inputs"):
        tiny.command(*appended)


def test_an_edited_kept_answer_is_no_extension(zoo, tmp_path):
    def generate(answers):
        rows = [{"prompt": f"Question {index}", "response": answer} for index, answer in enumerate(answers)]
        (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = [f"target.model={zoo.folder('llama')}", f"data.path={tmp_path}/data.jsonl", "data.answers=keep"]
        tiny.command(f"run_dir={tmp_path}/run", "stage=generate", *settings)

    generate("abcd")
    generate("abcde")
    assert len(examples(tmp_path / "run")) == 5
    with pytest.raises(UserError, match="made with other inputs"):
        generate("aXcdef")


@pytest.mark.parametrize("moment", ["before the manifest", "after the manifest"])
def test_a_kill_while_the_corpus_is_extended_loses_nothing(original, run, appended, answered, monkeypatch, moment):
    move_file = corpus_module.move_file

    def move_and_die(source, destination):
        if source.name != "manifest.json" or moment == "after the manifest":
            move_file(source, destination)
        if source.name == "manifest.json":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(corpus_module, "move_file", move_and_die)
        tiny.command(*appended, "stage=generate")
    assert len(examples(run)) == (32 if moment == "after the manifest" else 24)

    tiny.write_prompts(run.parent / "data.jsonl", 33 if moment == "after the manifest" else 32)
    tiny.command(*appended, "stage=generate")
    assert sorted(answered) == sorted(examples(run).keys() - examples(original).keys())
    assert not PartialCorpus(run / "corpus").folder.exists()


def test_a_continued_training_resumes_without_its_archive(run, appended, tmp_path):
    longer = [*appended, "stage=eagle", "train.save_every=2"]
    tiny.command(*longer)
    unbroken = runs.weights(run)

    shutil.rmtree(run / "checkpoints/eagle/step-4")
    shutil.rmtree(run / "earlier-checkpoints")
    tiny.command(*longer)
    torch.testing.assert_close(runs.weights(run), unbroken, rtol=0, atol=0)


def test_a_drafter_is_measured_on_a_grown_corpus_without_training(run, appended):
    tiny.command(*appended, "stage=generate")
    tiny.command(*appended, "stage=evaluate")

    refresh = runs.report(run)["refresh"]
    assert runs.steps(run, "eagle") == [4]
    assert (refresh["step"], refresh["num_new_prompts"], refresh["num_own_prompts"]) == (4, 2, 5)


def test_a_changed_target_continues_from_the_old_drafter_on_the_same_splits(zoo, run, appended, tmp_path):
    tiny.command(*appended, "stage=generate")
    splits = {example.prompt_key: example.split for example in examples(run).values()}

    target = shutil.copytree(zoo.folder("llama"), tmp_path / "tuned")
    tensors = load_file(target / "model.safetensors")
    save_file({name: 1.05 * tensor for name, tensor in tensors.items()}, target / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match="overwrite=true"):
        tiny.command(*appended, f"target.model={target}")
    tiny.command(*appended, f"target.model={target}", "overwrite=true")

    assert {example.prompt_key: example.split for example in examples(run).values()} == splits
    assert [result["step"] for result in runs.report(run)["results"] if result["name"] == "eagle"] == [0, 4]
    assert "earlier-checkpoints" in runs.manifest(run, "eagle")["start"]["model"]


def test_a_data_fraction_trains_on_nested_shares_and_is_part_of_the_recipe(run):
    train = Corpus(run / "corpus").examples("train")
    quarter = set(train.fraction(0.25).row_ids())
    assert len(quarter) == 4 and quarter < set(train.fraction(0.5).row_ids())

    tiny.command(f"run_dir={run}", "stage=eagle", "name=part", "train.data_fraction=0.25", "train.epochs=2")
    manifest = runs.manifest(run, "part")
    assert (manifest["num_steps"], manifest["data_tokens"]) == (2, train.fraction(0.25).num_labels().sum())
    with pytest.raises(UserError, match=r"train.data_fraction: was 1.0, now 0.5"):
        tiny.command(f"run_dir={run}", *SMALL, "train.data_fraction=0.5")
