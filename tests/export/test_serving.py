"""serve=, an export's card and its check of itself, the Hub, and transformers' assisted generation."""

import json
import shutil
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import runs
import tiny
import torch
from huggingface_hub import HfApi, ModelCard
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from specalign import SpeculativeDecoder, UserError
from specalign.decoding.shapes import DraftShape
from specalign.drafters.methods.medusa import serving as medusa_serving
from specalign.drafters.stored import StoredDrafter
from specalign.engines.base import Launch
from specalign.engines.registry import ENGINES
from specalign.engines.support import Supported
from specalign.export import check
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource

SMALL = ["eval.max_new_tokens=8", "eval.max_rows=2", "eval.selection_rows=1"]


@pytest.fixture
def run(zoo, tmp_path):
    return shutil.copytree(zoo.exported()[0], tmp_path / "run")


@pytest.fixture
def fresh(zoo, tmp_path):
    data = tiny.write_prompts(tmp_path / "data.jsonl", 10)
    common = [f"run_dir={tmp_path}/run", f"target.model={zoo.folder('llama')}", f"data.path={data}", *SMALL]
    return [*common, "generate.max_new_tokens=8", "train.max_steps=1"]


def test_each_engine_that_needs_another_layout_has_a_folder(zoo):
    exports = (zoo.exported()[0] / "export").iterdir()
    assert {export.name: sorted(path.name for path in export.iterdir() if path.is_dir()) for export in exports} == {
        "distill": ["adapter", "llamacpp"],
        "eagle3": ["llamacpp", "speculators"],
        "eagle1": ["sglang"],
        "dspark": ["llamacpp", "speculators"],
        "dflash": ["llamacpp", "speculators"],
        "medusa": ["original"],
        "medusa-own": ["original", "vllm"],
    }
    folder = zoo.exported()[0] / "export" / "eagle1"
    names = [StoredDrafter.open(path).config["architectures"] for path in (folder, folder / "sglang")]
    assert names == [["LlamaForCausalLM"], ["LlamaForCausalLMEagle"]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("serve=llamacpp eagle.variant=eagle1", "llama.cpp .* cannot run eagle: it has EAGLE-3 only"),
        ("serve=llamacpp eagle.layers=[1,3]", "exactly three"),
        ("serve=llamacpp target.model={qwen2}", "inner layers of a qwen2 target"),
        ("serve=vllm target.model={gpt2}", "inner layers of a gpt2 target"),
        ("serve=llamacpp eagle.norm_output=true", "would ignore norm_output"),
        ("serve=sglang dspark.vocab_size=100", "no reduced vocabulary"),
        ("serve=sglang eagle.layers=[2]", "would skip fc"),
        ("serve=sglang stage=eagle eagle.variant=eagle1 target.model={gpt2}", "no EAGLE with a gpt2 target"),
        ("stage=export export.step=2", "names a checkpoint, and .* has none"),
        ("serve=sglang stage=medusa", "SGLang .* no medusa drafters"),
        ("serve=llamacpp methods=[eagle,medusa]", "no medusa drafters"),
        ("serve=tgi", "Choose one of: specalign, vllm, sglang, llamacpp"),
        ("export.push_to=org/name", "is for stage=export"),
        ("stage=export export.push_to=name", "a Hub id such as"),
        ("stage=import", "needs imported.model"),
        ("stage=evaluate eval.server.plain_url=http://127.0.0.1:1", "lacks its url"),
    ],
)
def test_what_the_engine_would_not_run_is_refused_before_any_work(zoo, fresh, tmp_path, monkeypatch, settings, message):
    monkeypatch.setattr(ModelRunner, "load", lambda *_: pytest.fail("the target was loaded"))
    with pytest.raises(UserError, match=message):
        tiny.command(*fresh, *settings.format(qwen2=zoo.folder("qwen2"), gpt2=zoo.folder("gpt2")).split())
    assert not (tmp_path / "run").exists()


def test_eagle_31s_norms_come_with_a_warning_about_who_ignores_them(fresh, caplog):
    tiny.command(*fresh, "stage=plan", "plan.measure=false")
    assert "ignore" not in caplog.text
    tiny.command(*fresh, "stage=plan", "plan.measure=false", "eagle.fc_norm=true", "eagle.norm_output=true")
    assert "eagle in llama.cpp: it would ignore fc_norm and norm_output" in caplog.text and "vLLM" not in caplog.text


@pytest.mark.slow
def test_a_run_for_vllm_takes_medusa_only_by_name_and_drafts_chains(fresh, tmp_path, caplog, capsys):
    tiny.command(*fresh, "serve=vllm")
    report = runs.report(tmp_path / "run")
    output = capsys.readouterr().out
    assert sorted(path.name for path in (tmp_path / "run" / "export").iterdir()) == ["dspark", "eagle"]
    shapes = {("plain", "none"), ("lookup", "chain:3"), ("eagle", "chain:3"), ("dspark", "chain:4")}
    assert {(result["name"], result["draft_shape"]) for result in report["results"]} == shapes
    assert report["recommendation"]["backend"] == "specalign" and "0.33 removed" in caplog.text
    assert "not vLLM's" in output and "times plain speed in specalign's decoder" in output
    tiny.command(*fresh, "stage=medusa")
    tiny.command(*fresh, "stage=export", "serve=specalign")
    tiny.command(*fresh, "stage=evaluate")
    assert "medusa" not in {result["name"] for result in runs.report(tmp_path / "run")["results"]}
    tiny.command(*fresh, "stage=export", "name=medusa")
    assert "up to 0.32" in (tmp_path / "run" / "export" / "medusa" / "README.md").read_text()


@pytest.mark.slow
def test_sglang_gets_trees_and_its_cards_the_fastest_shape_that_each_engine_runs(run, caplog):
    tiny.command(f"run_dir={run}", "stage=evaluate", "serve=sglang", "eval.shapes=['chain:2','tree:5x2']", *SMALL)
    report = runs.report(run)
    assert {r["name"] for r in report["results"] if r["draft_shape"] == "tree:5x2"} == {"eagle3", "eagle1"}
    assert {r["name"] for r in report["validation_results"]} == {"plain", "distill", "eagle3", "eagle1", "dflash"}
    with pytest.raises(UserError, match="serve=specalign"):
        tiny.command(f"run_dir={run}", "stage=export", "name=medusa")

    for result in report["validation_results"]:
        result["speedup"] = {"tree:5x2": 3, "chain:2": 2}.get(result["draft_shape"], 1)
    (run / "report.json").write_text(json.dumps(report))
    tiny.command(f"run_dir={run}", "stage=export", "name=eagle3")
    # The card keeps what a later report no longer holds.
    (run / "report.json").unlink()
    tiny.command(f"run_dir={run}", "stage=export", "name=eagle3")
    export = run / "export" / "eagle3"
    assert "steps 2 --speculative-eagle-topk 5 --speculative-num-draft-tokens 6" in runs.card_section(export, "SGLang")
    drafter = {"method": "eagle3", "model": str(export), "num_speculative_tokens": 2}
    assert json.loads(runs.card_command(export, "vLLM")[-1]) == drafter
    assert '"speculative_tokens": 2' in (export / "speculators" / "config.json").read_text()
    step = StoredDrafter.open(export).step
    card = ModelCard.load(export / "README.md")
    (tree,) = [r for r in report["results"] if (r["name"], r["step"], r["draft_shape"]) == ("eagle3", step, "tree:5x2")]
    assert (
        f"| specalign's decoder | tree:5x2 | {tree['acceptance_rate']:.2f} | {tree['accepted_length']:.2f}" in card.text
    )
    assert "speculative-decoding" in card.data.tags and "| `eagle.vocab_size` | `150` |" in card.text


@pytest.mark.parametrize("engine", ENGINES)
def test_a_path_stays_one_word_of_a_command(engine):
    path = "/a b/it's $(x) `y`;"
    command = ENGINES[engine].command(Launch(path, None, path, Supported("eagle3"), DraftShape.chain(2)))
    words = runs.execute("sh", "-c", f"printf '%s\\n' {command}").splitlines()
    assert path in words and (engine != "vllm" or json.loads(words[-1])["model"] == path)


def test_sglang_is_told_a_context_that_the_drafter_has(zoo, tmp_path):
    stretched = tiny.make_model(tmp_path, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    for name in ("distill", "eagle3", "eagle1"):
        export = StoredDrafter.open(zoo.exported()[0] / "export" / name)
        targets = (ModelSource.find(str(folder)) for folder in (zoo.exported()[1], stretched))
        assert [export.engine_support(target)["sglang"].flags for target in targets] == [
            (),
            ("--context-length", "256"),
        ]


def test_a_distilled_export_on_the_hub_is_a_warm_start(zoo, fresh, tmp_path, monkeypatch):
    cache = tiny.mock_hub(monkeypatch, zoo.exported()[0] / "export", tmp_path)
    models = [f"target.model={zoo.exported()[1]}", f"draft.model={zoo.root}/served-draft"]
    tiny.command(*fresh, *models, "stage=distill", "train.warm_start=org/distill")
    assert runs.manifest(tmp_path / "run", "distill")["start"] == {"model": "org/distill"}
    assert [path.name for path in (cache / "org" / "distill").iterdir() if path.is_dir()] == ["adapter"]


def test_a_drafter_that_we_cannot_write_as_gguf_gets_the_converters_command(zoo, fresh, tmp_path):
    tiny.command(*fresh, f"draft.model={zoo.draft('gemma')}", "stage=export", "name=distill")
    export = tmp_path / "run" / "export" / "distill"
    assert not (export / "llamacpp").exists() and f"{export}.gguf" in runs.card_command(export, "llama.cpp")
    assert "no GGUF for a gemma model" in (export / "README.md").read_text()


def test_a_named_checkpoint_replaces_the_export_only_when_asked(run):
    export = run / "export" / "eagle3"
    (other,) = set(runs.steps(run, "eagle3")) - {StoredDrafter.open(export).step}
    named = [f"run_dir={run}", "stage=export", f"export.step={other}", "name=eagle3"]
    for arguments, message in [
        (named[:3], "Give name="),
        ([*named, "export.step=7"], "no step 7"),
        (named, "overwrite"),
    ]:
        with pytest.raises(UserError, match=message):
            tiny.command(*arguments)
    tiny.command(*named, "overwrite=true")
    exported = load_file(export / "model.safetensors")
    checkpoint = load_file(run / f"checkpoints/eagle3/step-{other}/model.safetensors")
    assert torch.equal(exported["fc.weight"], checkpoint["fc.weight"])


def test_an_edited_card_and_files_inside_a_layout_are_kept(run, caplog):
    export = run / "export" / "eagle3"
    again = [f"run_dir={run}", "stage=export", "name=eagle3", "overwrite=true"]
    (export / "README.md").write_text("Mine.")
    (export / "llamacpp" / "q4.gguf").touch()
    tiny.command(*again)
    assert "has been edited" in caplog.text
    (export / "config.json").unlink()
    with pytest.raises(UserError, match=r"README\.md.*llamacpp/q4\.gguf"):
        tiny.command(*again)
    assert (export / "README.md").read_text() == "Mine."


FAULTS = {
    "missing|lacks": lambda tensors, name: tensors.pop(name),
    "extra": lambda tensors, name: tensors.update({"stray.weight": torch.ones(2)}),
    "empty": lambda tensors, name: tensors[name].zero_(),
    "not finite": lambda tensors, name: tensors[name][0].fill_(torch.nan),
    "misshapen|Cannot load": lambda tensors, name: tensors.update({name: torch.zeros(0)}),
    "drafts differently": lambda tensors, name: tensors.update({name: tensors[name].flip(0)}),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("drafter", "layout", "tensor"),
    [
        ("distill", ".", "model.layers.1.self_attn.q_proj.weight"),
        ("medusa", ".", "lm_head.weight"),
        ("eagle3", "speculators", "layers.0.self_attn.k_proj.weight"),
        ("eagle1", "sglang", "layers.0.mlp.up_proj.weight"),
    ],
)
def test_the_check_finds_each_fault(zoo, tmp_path, drafter, layout, tensor, fault):
    trainer, checkpoint = zoo.trained("llama", drafter)
    path = tiny.export(trainer, checkpoint, tmp_path / "export") / layout / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    FAULTS[fault](tensors, tensor)
    save_file(tensors, path, {"format": "pt"})
    with pytest.raises(UserError, match=fault):
        check.check(trainer.target.source, checkpoint, [path.parent])


@pytest.mark.slow
def test_a_faulty_export_is_caught_in_a_new_process_and_not_kept(run, monkeypatch, check_in_new_process):
    shutil.rmtree(run / "export" / "medusa")
    monkeypatch.setattr(check, "check_in_new_process", check_in_new_process)
    whole = medusa_serving._full_head
    monkeypatch.setattr(medusa_serving, "_full_head", lambda *arguments: whole(*arguments).flip(0))
    with pytest.raises(UserError, match=r"medusa failed its check.*original drafts differently"):
        tiny.command(f"run_dir={run}", "stage=export", "name=medusa")
    assert not list((run / "export").glob("*medusa")) and not list((run / "export").glob(".*"))


def test_exporting_for_another_target_is_a_warning_or_an_error(run, tmp_path, caplog):
    for folder in ("export", "corpus"):
        shutil.rmtree(run / folder)
    again = [f"run_dir={run}", "stage=export", "name=eagle1"]
    with pytest.raises(UserError, match="trained for a target with"):
        tiny.command(*again, f"target.model={tiny.make_model(tmp_path / 'narrow', hidden_size=32)}")
    tiny.command(*again, f"target.model={tiny.make_model(tmp_path / 'tuned', seed=4)}")
    assert "other weights" in caplog.text


def test_the_cards_assisted_generation_takes_our_rounds(zoo):
    run, folder = zoo.exported()
    target = AutoModelForCausalLM.from_pretrained(folder)
    export = run / "export" / "distill"
    prompt = tiny.random_prompts(1)[0]
    passes = []
    target.register_forward_hook(lambda *_: passes.append(1))
    ids = torch.tensor([prompt])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 64, "do_sample": False}
    names = {"AutoModelForCausalLM": AutoModelForCausalLM, "SpeculativeDecoder": SpeculativeDecoder}
    names |= {"target": target, "inputs": inputs}
    for title in ("transformers", "specalign"):
        exec(runs.card_section(export, title), names)
    length = json.loads((export / "specalign.json").read_text())["draft_length"]
    ours = SpeculativeDecoder.from_pretrained(folder, export, length).generate(prompt, 64)
    assert names["decoder"].generate(prompt, 64).token_ids == ours.token_ids
    assert names["output"][0, len(prompt) :].tolist() == ours.token_ids and ours.accepted_length > 1.5
    # Its first pass is the prefill and a round in one.
    assert abs(len(passes) - (len(ours.token_ids) - 1) / ours.accepted_length) <= 1


@pytest.fixture
def hub(monkeypatch):
    """Takes the calls that the real client takes, and reaches nothing."""
    client = create_autospec(HfApi)
    monkeypatch.setattr("specalign.export.hub.HfApi", client)
    client.return_value.model_info.return_value = SimpleNamespace(private=True)
    client.return_value.list_repo_files.return_value = [".gitattributes"]
    return client.return_value


def test_only_push_to_reaches_the_hub_and_only_with_the_exports_own_files(run, hub):
    exporting = [f"run_dir={run}", "stage=export", "name=eagle3"]
    (run / "export" / "eagle3" / "secret.txt").touch()
    tiny.command(*exporting)
    assert not hub.method_calls
    hub.list_repo_files.return_value += ["old.safetensors", "LICENSE"]
    tiny.command(*exporting, "export.push_to=org/fast", "overwrite=true")
    hub.create_repo.assert_called_once_with("org/fast", private=True, exist_ok=True)
    card, *added, deleted = hub.create_commit.call_args.args[1]
    assert {file.path_in_repo for file in added} >= {"specalign.json", "model.safetensors", "llamacpp/drafter.gguf"}
    assert "secret.txt" not in {file.path_in_repo for file in added} and deleted.path_in_repo == "old.safetensors"
    text = card.path_or_fileobj.decode()
    assert "hf download org/fast --local-dir fast" in text and "--model-draft fast/llamacpp" in text
    (run / "export" / "eagle3" / "README.md").write_text("Mine.")
    tiny.command(*exporting, "export.push_to=org/fast", "overwrite=true")
    assert hub.create_commit.call_args.args[1][0].path_or_fileobj == b"Mine."


def test_a_push_that_cannot_or_should_not_happen_stops_before_the_work(fresh, tmp_path, hub):
    def refusal(name="eagle"):
        with pytest.raises(UserError) as caught:
            tiny.command(*fresh, "stage=export", f"name={name}", "export.push_to=org/fast")
        return str(caught.value)

    assert "for one drafter" in refusal("null")
    hub.list_repo_files.return_value = ["model.safetensors"]
    assert "already holds files" in refusal()
    hub.model_info.return_value.private = False
    assert "is public" in refusal()
    hub.whoami.side_effect = OSError("no token")
    assert "hf auth login" in refusal() and not (tmp_path / "run").exists()
