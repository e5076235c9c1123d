"""Checks what follows a first run: warm starts, importing, serving in an engine, and loading an export."""

import json
import re
import shlex
import shutil

import pytest
import runs
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from specalign import SpeculativeDecoder, UserError
from specalign.data.corpus import Corpus
from specalign.drafters.build_context import BuildContext
from specalign.drafters.common.vocabulary_extension import VocabularyExtension
from specalign.stages import importing

SHORT = ["eval.max_new_tokens=8", "eval.shapes=[]"]


@pytest.fixture(scope="module")
def trained(zoo, tmp_path_factory):
    """A run whose EAGLE has learnt its one prompt's answer, and has a draft vocabulary of only that answer's size."""
    folder = tmp_path_factory.mktemp("trained")
    # These differ only far from their ends, so their answers are alike.
    (folder / "data.txt").write_text("".join(f"{index} {'narrow ' * 20}\n" for index in range(12)))
    settings = [f"target.model={zoo.folder('llama')}", f"data.path={folder}/data.txt", "generate.max_new_tokens=8"]
    settings += ["methods=[eagle]", "eagle.vocab_size=48", "eagle.learning_rate=1e-2", "train.max_steps=40"]
    tiny.command(f"run_dir={folder}/run", *settings, "train.num_checkpoints=1", "data.held_out_fraction=0.25", *SHORT)
    return folder / "run"


def test_a_warm_start_is_measured_as_step_0_and_wins_over_a_training_that_ruins_it(trained, tmp_path):
    run = tmp_path / "run"
    start = [f"corpus.path={trained}/corpus", f"train.warm_start={trained}/export/eagle", "methods=[eagle]"]
    tiny.command(f"run_dir={run}", *start, "train.max_steps=8", "train.learning_rate=3", *SHORT)

    lengths = {
        manifest["step"]: manifest["validation"]["accepted_length"] for manifest in runs.report(run)["checkpoints"]
    }
    assert lengths[0] == runs.manifest(trained, "eagle")["validation"]["accepted_length"] > max(lengths[4], lengths[8])
    assert {result["step"] for result in runs.report(run)["validation_results"] if result["name"] == "eagle"} == {0}
    assert json.loads((run / "export/eagle/specalign.json").read_text())["step"] == 0


def test_the_manuals_warm_start_takes_its_target_from_the_start_and_extends_its_vocabulary(
    trained, tmp_path, monkeypatch
):
    manual = (runs.ROOT / "docs/warm-starts.md").read_text()
    example = shlex.split(re.search(r"(?m)^python -m specalign (.*train.warm_start=.*)$", manual)[1], comments=True)
    assert not any(word.startswith("target.model") for word in example)

    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained / "export", "runs/a/export")
    tiny.write_prompts(tmp_path / "new.jsonl", 8)
    tiny.command(*example, "generate.max_new_tokens=8", "train.max_steps=1")

    old = load_file(trained / "export/eagle/model.safetensors")
    new = load_file(tmp_path / "runs/b/checkpoints/eagle/step-0/model.safetensors")
    answer_tokens = torch.cat(
        [torch.tensor(ids) for ids in Corpus(tmp_path / "runs/b/corpus").examples("train").answer_tokens()]
    )
    assert not old["t2d"][answer_tokens].all() and new["t2d"][answer_tokens].all()
    assert torch.equal(new["lm_head.weight"][old["t2d"][new["t2d"]]], old["lm_head.weight"])


@pytest.mark.parametrize("width", [64, 32])
def test_new_rows_of_a_trained_head_follow_its_old_ones(zoo, width):
    head = zoo.target("llama").head
    torch.manual_seed(0)
    whole = head.lm_head_weight.float() @ torch.randn(64, width)
    old_ids = torch.arange(0, 260, 2)
    context = BuildContext(head, None, torch.arange(260), sample=None, num_seen_tokens=20)

    extension = VocabularyExtension.choose(old_ids, context, size_key="draft_vocab_size")
    assert extension.added_ids.tolist() == list(range(1, 20, 2))
    torch.testing.assert_close(extension.lm_head(whole[old_ids], head), whole[extension.token_ids], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "source", ["corpus.path={run}/corpus", "data.path={run}/../data.txt", "eval.path={run}/../data.txt"]
)
def test_an_imported_drafter_is_judged_on_the_runs_prompts(zoo, trained, tmp_path, caplog, monkeypatch, source):
    tried = []
    try_drafter = importing.try_drafter
    monkeypatch.setattr(importing, "try_drafter", lambda *given: (tried.extend(given[2]), try_drafter(*given))[1])
    models = [f"target.model={zoo.folder('llama')}", f"imported.model={trained}/export/eagle"]
    tiny.command(
        f"run_dir={tmp_path}", "stage=import", *models, source.format(run=trained), "data.held_out_fraction=0.25"
    )

    assert "on a few of the run's prompts" in caplog.text
    corpus = Corpus(trained / "corpus")
    splits = ["train", "validation", "test"] if source.startswith("eval") else ["validation"]
    assert tried and all(
        prompt in [row.prompt_ids for split in splits for row in corpus.examples(split)] for prompt in tried
    )


@pytest.mark.parametrize("name", [[], ["name=eagle"]])
def test_evaluating_a_drafter_of_a_replaced_corpus_stops_and_keeps_the_report(trained, tmp_path, name):
    run = shutil.copytree(trained, tmp_path / "run")
    tiny.command(f"run_dir={run}", "stage=generate", "generate.max_new_tokens=3", "overwrite=true")
    with pytest.raises(UserError, match="has been replaced since eagle trained"):
        tiny.command(f"run_dir={run}", "stage=evaluate", *name)
    assert runs.report(run) == runs.report(trained)


def test_an_engine_gets_the_fastest_of_several_draft_lengths(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    assert "the only fixed shape that was timed" in (run / "export/eagle/README.md").read_text()

    tiny.command(
        f"run_dir={run}", "stage=evaluate", "serve=vllm", "eval.max_new_tokens=8", "eval.shapes=['tree:7x3',auto]"
    )
    tiny.command(f"run_dir={run}", "stage=export")
    timed = {
        row["draft_shape"]: row["speedup"] for row in runs.report(run)["validation_results"] if row["name"] == "eagle"
    }
    assert list(timed) == ["chain:3", "chain:2", "chain:5"]
    config = json.loads(runs.card_command(run / "export/eagle", "vLLM")[-1])
    assert f"chain:{config['num_speculative_tokens']}" == max(timed, key=timed.get)


def test_an_export_alone_loads_the_target_that_it_names(zoo, trained):
    alone = SpeculativeDecoder.from_pretrained(trained / "export/eagle", draft_shape=3, device="cpu")
    prompt = Corpus(trained / "corpus").examples("train")[0].prompt_ids
    result = alone.generate(prompt, max_new_tokens=8)
    assert result.token_ids == tiny.reference_answer(zoo.reference("llama"), prompt, 8) and result.accepted_length > 1.5

    with pytest.raises(UserError, match="is a drafter"):
        SpeculativeDecoder.from_pretrained(trained / "export/eagle", "lookup")


def test_an_adapter_is_served_merged(zoo, tmp_path):
    run = tmp_path / "run"
    settings = [f"run_dir={run}", f"target.model={zoo.folder('adapter')}", "serve=vllm", "methods=[eagle]"]
    settings += [
        f"data.path={tiny.write_prompts(tmp_path / 'data.jsonl', 6)}",
        "generate.max_new_tokens=8",
        "train.max_steps=1",
    ]
    with pytest.raises(UserError, match="is for the merged target"):
        tiny.command(*settings, "name=target")
    tiny.command(*settings, *SHORT)

    merged = run / "export/target"
    assert runs.card_command(run / "export/eagle", "vLLM")[2] == str(merged)
    assert shlex.split(runs.report(run)["recommendation"]["serve_command"])[2] == str(merged)

    # With its own tokenizer and template, the merged model gives the corpus's answer.
    example = next(
        row
        for split in ("train", "validation", "test")
        for row in Corpus(run / "corpus").examples(split)
        if not row.row_id
    )
    chat = [{"role": "user", "content": "Question 0"}]
    prompt = AutoTokenizer.from_pretrained(merged).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert prompt + tiny.reference_answer(AutoModelForCausalLM.from_pretrained(merged), prompt, 8) == example.input_ids

    (merged / "model.safetensors").write_bytes(b"")
    tiny.command(*settings, "stage=export")
    assert load_file(merged / "model.safetensors")
    (merged / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match=r"notes\.txt"):
        tiny.command(*settings, "stage=export")
