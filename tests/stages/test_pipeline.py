"""Runs the stages as the command line does, and checks what they write, reuse and refuse."""

import json
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
import tiny
from runs import report

from specalign import SpeculativeDecoder, UserError
from specalign.cli.compose import compose_command
from specalign.config.remembered import remember
from specalign.data.corpus import Corpus
from specalign.target.runner import ModelRunner
from specalign.training.loop import Trainer
from specalign.training.tracking import Tracker

SMALL = ["generate.max_new_tokens=12", "train.max_steps=4", "eval.max_new_tokens=8", "eval.max_rows=3"]
SMALL += tiny.SHORT_AUDIT
METHODS = ["distill", "medusa", "eagle", "dspark"]


def specalign(*arguments, cwd):
    return subprocess.run([sys.executable, "-m", "specalign", *arguments], cwd=cwd, capture_output=True, text=True)


def snapshot(folder):
    """Returns when each file of weights or examples was last written."""
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.suffix in (".safetensors", ".parquet")}


@pytest.fixture(scope="module")
def finished(zoo, tmp_path_factory):
    """A whole run on an adapter target, from a real process with relative paths and the default tracker."""
    home = tmp_path_factory.mktemp("home")
    tiny.write_prompts(home / "data.jsonl")
    models = [f"target.model={zoo.folder('adapter')}", f"draft.model={zoo.draft('adapter')}", "target.device=cpu"]
    result = specalign("run_dir=run", "data.path=data.jsonl", *models, *SMALL, cwd=home)
    assert result.returncode == 0, result.stderr
    return home / "run", result


@pytest.fixture
def run(finished, tmp_path):
    """A copy of the finished run, which a test may change."""
    return shutil.copytree(finished[0], tmp_path / "run", ignore=shutil.ignore_patterns("wandb"))


@pytest.fixture
def fresh(zoo, tmp_path):
    """The settings of a small run that does not exist yet."""
    data = tiny.write_prompts(tmp_path / "data.jsonl")
    return [f"run_dir={tmp_path}/run", f"target.model={zoo.folder('llama')}", f"data.path={data}", *SMALL]


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(ModelRunner, "load", lambda *_: pytest.fail("the target was loaded"))


@pytest.mark.slow
def test_the_run_folder(finished):
    run, result = finished
    assert sorted(path.name for path in run.parent.iterdir()) == ["data.jsonl", "run"]
    (part,) = (run / "corpus").glob("*.parquet")
    table = pq.read_table(part)
    assert table.column_names[:6] == ["row_id", "split", "category", "input_ids", "loss_mask", "finish_reason"]
    assert table["row_id"].to_pylist() == list(range(24))
    for name in METHODS:
        assert sorted(path.name for path in (run / "checkpoints" / name).iterdir()) == ["step-2", "step-4"]
        assert any((run / "checkpoints" / name / "step-4").glob("*.safetensors"))
        assert (run / "export" / name / "model.safetensors").exists()
    assert "accepted length" in result.stdout
    assert "linear layers:" in result.stdout
    assert "step/s" in result.stderr


@pytest.mark.slow
def test_the_report(finished):
    data = report(finished[0])
    chains = {(r["method"], r["step"]): r for r in data["results"] if not r["draft_shape"].startswith("tree")}
    trained = {(method, step) for method in METHODS for step in (2, 4)}
    assert set(chains) == {("plain", None), ("lookup", None), ("distill", 0)} | trained
    trees = [result for result in data["results"] if result["draft_shape"].startswith("tree")]
    assert sorted(tree["method"] for tree in trees) == ["dspark", "eagle", "medusa"]
    for result in data["results"]:
        assert result["matches_plain"] == 1
        assert (result["batch_size"], result["backend"]) == (1, "specalign")
        assert result["speedup"] == pytest.approx(
            result["tokens_per_second"] / chains["plain", None]["tokens_per_second"]
        )
        assert (
            result["chain_acceptance_by_position"] == chains[result["method"], result["step"]]["acceptance_by_position"]
        )
        for key in ("accepted_length", "tokens_per_second", "speedup", "end_to_end_speedup"):
            low, high = result[f"{key}_interval"]
            assert low - 1e-9 <= result[key] <= high + 1e-9
            assert key in data["definitions"]
    assert data["format_version"] == 1
    assert data["hardware"]["device"]
    assert data["kernel_path"]["linear"]
    assert "accepted_length_gain_interval" in chains["distill", 4]
    assert {key[0] for key, result in chains.items() if result["calibration_error_by_position"]} == {"dspark"}
    test_rows = {row.row_id for row in Corpus(finished[0] / "corpus").examples("test")}
    assert {prompt["row_id"] for prompt in data["prompts"]} == test_rows


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_an_export_decodes_as_evaluation_measured(zoo, finished, name):
    run = finished[0]
    folder = finished[0] / "export" / name
    manifest = json.loads((folder / "specalign.json").read_text())
    timed = [r for r in report(run)["validation_results"] if (r["name"], r["step"]) == (name, manifest["step"])]
    decoder = SpeculativeDecoder.from_pretrained(zoo.folder("adapter"), folder, manifest["draft_shape"], device="cpu")
    assert decoder.draft_shape == max(timed, key=lambda result: result["speedup"])["draft_shape"]
    key = (name, manifest["step"], decoder.draft_shape)
    (measured,) = [r for r in report(run)["results"] if (r["name"], r["step"], r["draft_shape"]) == key]
    rows = {row.row_id: row for row in Corpus(run / "corpus").examples("test")}
    for prompt, counts in zip(report(run)["prompts"], measured["per_prompt"], strict=True):
        result = decoder.generate(rows[prompt["row_id"]].prompt_ids, 8)
        assert result.token_ids == tiny.reference_answer(zoo.reference("adapter"), rows[prompt["row_id"]].prompt_ids, 8)
        assert result.accepted_length == (counts["tokens"] - 1) / counts["rounds"]


def test_the_log_says_how_much_of_the_corpus_is_read(fresh, caplog):
    tiny.command(*fresh, "stage=medusa", "train.batch_size=2")
    assert "medusa: 4 steps, or 0.4 epoch(s) of 20 rows" in caplog.text


@pytest.mark.slow
def test_adaptive_shapes_and_a_sweep_are_reported(run, capsys):
    shapes = "eval.shapes=[auto,auto+lookup,'chain:4@0.3']"
    grid = ["eval.batch_sizes=[3,1]", "eval.context_lengths=[40]"]
    tiny.command(f"run_dir={run}", "stage=evaluate", "name=eagle", *SMALL, shapes, *grid)
    data = report(run)
    best = [result for result in data["results"] if result["name"] == "eagle" and result["draft_shape"] != "chain:3"]
    assert [result["draft_shape"] for result in best] == ["auto", "auto+lookup", "chain:4@0.3"]
    assert all(result["matches_plain"] == 1 for result in data["results"] + data["sweep_results"])
    swept = [result for result in data["sweep_results"] if result["draft_shape"] == "auto"]
    assert [(r["batch_size"], r["context_length"], r["mean_rows"] > 1) for r in swept] == [
        (1, 40, False),
        (3, 40, True),
    ]
    for text in (capsys.readouterr().out, (run / "report.html").read_text()):
        assert "as auto, with prompts of 40 tokens," in text
    tiny.command(f"run_dir={run}", "stage=export", "name=eagle")
    assert json.loads((run / "export" / "eagle" / "specalign.json").read_text())["draft_shape"] == "chain:3"


def test_a_tracker_failure_is_only_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("wandb.init", lambda **_: 1 / 0)
    with Tracker(True, tmp_path, "x", {}) as tracker:
        tracker.log({"loss": 1.0})
    assert "wandb failed" in caplog.text


@pytest.mark.slow
def test_a_second_command_needs_no_models_and_redoes_nothing(run, no_weights):
    before = snapshot(run)
    measured = report(run)
    tiny.command(f"run_dir={run}", *SMALL)
    assert snapshot(run) == before
    assert report(run) == measured


@pytest.mark.slow
def test_a_variant_shares_the_run_and_the_old_report_is_kept(run):
    before = snapshot(run)
    old = report(run)
    tiny.command(f"run_dir={run}", "stage=eagle", "name=one", "eagle.variant=eagle1", "train.max_steps=1", "seed=4")
    tiny.command(f"run_dir={run}", "stage=evaluate", "name=one", "eval.temperature=1", *SMALL)
    tiny.command(f"run_dir={run}", "stage=export")
    assert before.items() <= snapshot(run).items()
    assert (run / "export" / "one" / "config.json").exists()
    assert {(r["name"], r["method"], r["temperature"]) for r in report(run)["results"] if r["step"]} == {
        ("one", "eagle", 1)
    }
    assert [json.loads(path.read_text()) for path in (run / "earlier-reports").iterdir()] == [old]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("generate.max_new_tokens=13", "generate.max_new_tokens: was 12, now 13"),
        ("data.max_rows=10", "the prompts"),
        ("train.max_length=60", "train.max_length: was 2048, now 60"),
        ("eagle.vocab_size=100", "eagle.vocab_size: was 16384, now 100"),
        ("distill.rank=4", "distill.rank: was 16, now 4"),
        ("seed=3", "seed: was 0, now 3"),
    ],
)
def test_changed_settings_are_named_and_nothing_is_touched(run, no_weights, change, message):
    before = snapshot(run)
    remembered = (run / "run.json").read_text()
    with pytest.raises(UserError, match=message):
        tiny.command(f"run_dir={run}", *SMALL, change)
    assert snapshot(run) == before
    assert (run / "run.json").read_text() == remembered


@pytest.mark.parametrize("what", ["the prompts", "chat template", "weights"])
def test_changed_content_under_the_same_path_is_noticed(fresh, tmp_path, what):
    arguments = [*fresh, "stage=generate", f"target.model={tiny.make_model(tmp_path / 'model')}"]
    tiny.command(*arguments)
    if what == "the prompts":
        tiny.write_prompts(tmp_path / "data.jsonl", prefix="Qvestion")
    elif what == "weights":
        tiny.make_model(tmp_path / "model", seed=1)
    else:
        tiny.make_tokenizer(tiny.CHATML + " ").save_pretrained(tmp_path / "model")
    with pytest.raises(UserError, match=f"{what}.*changed"):
        tiny.command(*arguments)


@pytest.mark.slow
def test_overwrite_never_mixes_old_with_new(run, caplog):
    changed = [f"run_dir={run}", *SMALL, "generate.max_new_tokens=6", "train.max_steps=3", "train.save_every=3"]
    tiny.command(*changed, "stage=medusa", "overwrite=true")
    assert [path.name for path in (run / "checkpoints" / "medusa").iterdir()] == ["step-3"]
    tiny.command(*changed, "stage=evaluate")
    assert {r["name"] for r in report(run)["results"] if r["step"]} == {"medusa"}
    assert "eagle is left out" in caplog.text
    with pytest.raises(UserError, match="another checkpoint"):
        tiny.command(*changed, "stage=export")
    tiny.command(*changed, "stage=export", "overwrite=true")
    assert json.loads((run / "export" / "medusa" / "specalign.json").read_text())["step"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["stage=evaluate", "stage=export"])
def test_measuring_or_exporting_never_replaces_the_corpus(run, caplog, stage):
    before = snapshot(run)
    with pytest.raises(UserError, match=r"(?s)was 12, now 13.*never replaces"):
        tiny.command(f"run_dir={run}", stage, "overwrite=true", "generate.max_new_tokens=13")
    tiny.command(f"run_dir={run}", *SMALL, stage, "name=medusa", "overwrite=true", "data.max_rows=10")
    assert snapshot(run) == before
    assert "have changed since" in caplog.text


def test_a_sampled_corpus_serves_drafters_of_any_seed(fresh, tmp_path):
    tiny.command(*fresh, "stage=generate", "generate.temperature=1")
    first = Corpus(tmp_path / "run" / "corpus").id
    tiny.command(*fresh, "stage=medusa", "seed=4")
    with pytest.raises(UserError, match="seed: was 0, now 5"):
        tiny.command(*fresh, "stage=generate", "seed=5")
    tiny.command(*fresh, "stage=generate", "seed=5", "overwrite=true")
    assert Corpus(tmp_path / "run" / "corpus").id != first
    assert compose_command(fresh).config.seed == 5


def test_a_template_that_writes_the_time_cannot_hide_a_training_prompt(fresh, tmp_path):
    tokenizer = tiny.make_tokenizer("{{ strftime_now('%S%f') }}" + tiny.CHATML)
    arguments = [*fresh, f"target.model={tiny.make_model(tmp_path / 'model', tokenizer=tokenizer)}"]
    tiny.command(*arguments, "stage=generate")
    tiny.command(*arguments, "stage=evaluate", f"eval.path={tmp_path}/data.jsonl")
    test_rows = {row.row_id for row in Corpus(tmp_path / "run" / "corpus").examples("test")}
    assert {prompt["row_id"] for prompt in report(tmp_path / "run")["prompts"]} == test_rows


@pytest.mark.slow
def test_evaluating_on_training_prompts_alone_is_refused_before_training(run, finished, tmp_path, no_weights):
    lines = (finished[0].parent / "data.jsonl").read_text().splitlines()
    (tmp_path / "seen.jsonl").write_text(lines[Corpus(run / "corpus").examples("train")[0].row_id])
    with pytest.raises(UserError, match="Every prompt"):
        tiny.command(f"run_dir={run}", "methods=[medusa]", "name=new", f"eval.path={tmp_path}/seen.jsonl")


@pytest.mark.slow
def test_a_corpus_is_shared_between_runs(finished, tmp_path):
    tiny.command(f"run_dir={tmp_path}", f"corpus.path={finished[0]}/corpus", "stage=medusa", "train.max_steps=1")
    assert (tmp_path / "checkpoints" / "medusa" / "step-1").exists()
    assert not (tmp_path / "corpus").exists()


def test_a_corpus_outlives_its_data_file(fresh, tmp_path, caplog):
    tiny.command(*fresh, "stage=generate")
    (tmp_path / "data.jsonl").unlink()
    tiny.command(fresh[0], "stage=medusa", "train.max_steps=1")
    assert "is gone" in caplog.text
    assert (tmp_path / "run" / "checkpoints" / "medusa" / "step-1").exists()


def test_without_a_draft_distill_is_skipped_and_held_out_rows_never_train(fresh, tmp_path, caplog, monkeypatch):
    trained = set()
    accumulate = Trainer._accumulate

    def recording_accumulate(trainer, examples, *arguments):
        trained.update(example.row_id for example in examples)
        return accumulate(trainer, examples, *arguments)

    monkeypatch.setattr(Trainer, "_accumulate", recording_accumulate)
    overlapping = tiny.write_prompts(tmp_path / "eval.jsonl", 5)
    tiny.command(*fresh, f"eval.path={overlapping}", "train.max_steps=10", "corpus.feature_cache_gb=0")
    assert "Skipping distill" in caplog.text
    assert not (tmp_path / "run" / "corpus" / "features").exists()
    assert trained == {row.row_id for row in Corpus(tmp_path / "run" / "corpus").examples("train")}
    assert not trained & set(range(5))
    assert report(tmp_path / "run")["results"][0]["dataset"] == "eval.jsonl"


@pytest.mark.slow
def test_training_prompts_are_left_out_of_a_later_evaluation(run, finished, caplog):
    tiny.command(
        f"run_dir={run}", "stage=evaluate", "name=medusa", f"eval.path={finished[0].parent}/data.jsonl", *SMALL
    )
    assert "22 prompt(s)" in caplog.text
    assert len(report(run)["prompts"]) == 2


def test_an_untrained_pair_is_measured_without_a_corpus(zoo, fresh, tmp_path):
    tiny.command(*fresh, "stage=evaluate", f"draft.model={zoo.draft('llama')}", f"eval.path={tmp_path}/data.jsonl")
    data = report(tmp_path / "run")
    assert [r["method"] for r in data["results"]] == ["plain", "lookup", "distill"]
    assert data["recommendation"] is None


@pytest.mark.slow
def test_answers_of_one_token_are_reported_as_untimed(run):
    tiny.command(f"run_dir={run}", "stage=evaluate", "eval.max_new_tokens=1")
    assert {(r["tokens_per_second"], r["speedup"], r["accepted_length"]) for r in report(run)["results"]} == {
        (None, None, 1)
    }


@pytest.mark.slow
def test_acceptance_alone_equals_the_timed_and_claims_no_speed(run, capsys):
    timed = report(run)["results"]
    tiny.command(f"run_dir={run}", "stage=evaluate", *SMALL, "eval.timed=false")
    data = report(run)
    assert [r["acceptance_by_position"] for r in data["results"]] == [r["acceptance_by_position"] for r in timed]
    speeds = {
        r[key] for r in data["results"] for key in ("tokens_per_second", "speedup", "end_to_end_speedup", "verdict")
    }
    assert speeds == {None}
    assert data["recommendation"] is None
    assert "Nothing was timed" in capsys.readouterr().out


@pytest.mark.slow
def test_export_needs_no_corpus_and_never_deletes_the_users_files(run, no_weights):
    shutil.rmtree(run / "corpus")
    folder = run / "export" / "eagle"
    (folder / "model.safetensors").rename(folder / "notes.txt")
    with pytest.raises(UserError, match=r"notes\.txt"):
        tiny.command(f"run_dir={run}", "stage=export", "overwrite=true")
    (folder / "notes.txt").unlink()
    tiny.command(f"run_dir={run}", "stage=export")
    assert (folder / "model.safetensors").exists()
    assert not (run / "corpus").exists()


def test_a_run_folder_cannot_allow_remote_code(fresh):
    tiny.command(*fresh, "stage=generate", "target.trust_remote_code=true")
    assert not compose_command(fresh[:1]).config.target.trust_remote_code


def test_export_builds_what_it_lacks(fresh, tmp_path):
    tiny.command(*fresh, "stage=export", "name=medusa")
    assert [path.name for path in (tmp_path / "run" / "export").iterdir()] == ["medusa"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("stage=distill", "Set draft.model"),
        ("stage=dance", "Choose one of"),
        ("train.max_stepz=3", "max_stepz"),
        ("+train.extra=3", "extra"),
        ("train.max_steps=many", "many"),
        ("train.max_steps=0", "above 0"),
        ("train.max_length=5", "no room for an answer"),
        ("train.strategy=zero9", "Choose one of: single"),
        ("eagle.layers=[0,9]", "from 1 to 3"),
        ("eval.shapes=[bush]", "not a draft shape"),
        ("eval.batch_sizes=[0]", "1 or more"),
        ("eval.context_lengths=[250]", "exceeds the target's context"),
        ("eval.path=/no/such.jsonl", "does not exist"),
        ("draft.model=/no/such", "not a folder"),
        ("data.max_rows=2", "2 distinct"),
        ("name=../up", "cannot name"),
        ("name=both", "stage=all trains several"),
        ("preset=nope", "quickstart"),
        ("train.epochs=inf", "must be finite"),
    ],
)
def test_mistakes_are_refused_before_any_work(fresh, tmp_path, no_weights, mistake, message):
    with pytest.raises(UserError, match=message):
        tiny.command(*fresh, mistake)
    assert not (tmp_path / "run").exists()


def test_a_wrong_draft_is_refused_before_any_work(zoo, fresh, tmp_path, no_weights):
    with pytest.raises(UserError, match=r"names wq.*q_proj"):
        tiny.command(*fresh, f"draft.model={zoo.draft('llama')}", "distill.modules=[wq]")
    with pytest.raises(UserError, match="tokenizers differ"):
        tiny.command(*fresh, f"draft.model={tiny.make_model(tmp_path / 'd', tokenizer=tiny.make_tokenizer(swap=True))}")


def test_a_folder_of_the_users_own_is_never_replaced(fresh, tmp_path):
    shared = [*fresh, "stage=generate", f"corpus.path={tmp_path}/shared", "overwrite=true"]
    tiny.command(*shared)
    (tmp_path / "shared" / "notes.txt").touch()
    with pytest.raises(UserError, match=r"notes\.txt"):
        tiny.command(*shared, "generate.max_new_tokens=3")
    (tmp_path / "shared" / "manifest.json").unlink()
    with pytest.raises(UserError, match="no corpus manifest"):
        tiny.command(*shared)
    with pytest.raises(UserError, match="contains run_dir"):
        tiny.command(*shared, f"corpus.path={tmp_path}/run")
    assert (tmp_path / "shared" / "notes.txt").exists()


@pytest.mark.parametrize("mistake", ["train.max_stepz=3", "seed=abc", "stage=nope", "a b", "target.model=/no/such"])
def test_the_process_exits_with_a_few_lines(tmp_path, mistake):
    result = specalign(mistake, cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.startswith("error: ")
    assert not list(tmp_path.iterdir())
    assert "Traceback" not in result.stderr
    assert len(result.stderr.splitlines()) <= 5


@pytest.mark.slow
def test_a_sweep_runs_each_job(fresh, tmp_path):
    sweep = ["-m", "stage=medusa", "medusa.num_heads=1,2", "name=m${medusa.num_heads}", "tracker=none"]
    run = tmp_path / "run"
    result = specalign(*sweep, *fresh, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    configs = [json.loads((run / "checkpoints" / name / "step-4" / "config.json").read_text()) for name in ("m1", "m2")]
    assert [config["num_heads"] for config in configs] == [1, 2]


def test_a_new_target_or_preset_drops_the_old_presets_settings_and_keeps_the_users(tmp_path):
    def remembered(*overrides):
        config = compose_command([f"run_dir={tmp_path}", *overrides]).config
        return config.draft.model, config.generate.max_new_tokens, config.data.path, config.eval.path

    first = compose_command([f"run_dir={tmp_path}", "data.path=my/data", "eval.path=my/eval"])
    remember(first.config, first.preset)
    assert remembered() == ("HuggingFaceTB/SmolLM2-135M", 128, "my/data", "my/eval")
    assert remembered("target.model=a/b") == (None, 256, "my/data", "my/eval")
    assert remembered("preset=qwen3-8b") == ("Qwen/Qwen3-0.6B", 1536, "HuggingFaceH4/ultrachat_200k", "my/eval")


@pytest.mark.parametrize("again", [[], ["preset=quickstart"]])
@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_run_keeps_its_version_of_a_shipped_preset(tmp_path, again, is_recorded):
    """The first release recorded only the preset's name."""
    stored = {"format_version": 1, "settings": {"preset": "quickstart", "target.model": "a/b"}}
    if is_recorded:
        stored["preset"] = {"settings": {"distill.epochs": 0.5, "medusa.epochs": 2}}
    (tmp_path / "run.json").write_text(json.dumps(stored))

    for overrides in (again, []):
        command = compose_command([f"run_dir={tmp_path}", *overrides])
        assert (command.config.distill.epochs, command.config.medusa.epochs) == (0.5, 2)
        remember(command.config, command.preset)

    assert compose_command([f"run_dir={tmp_path}", *again, "medusa.epochs=7"]).config.medusa.epochs == 7
    assert compose_command([f"run_dir={tmp_path}/new", *again]).config.medusa.epochs != 2


def test_presets(tmp_path):
    def config(*overrides):
        return compose_command([f"run_dir={tmp_path}", *overrides]).config

    assert config().draft.model == "HuggingFaceTB/SmolLM2-135M"
    assert config("target.model=a/b").draft.model is None
    for preset, draft in (("llama3.1-8b", "meta-llama/Llama-3.2-1B-Instruct"), ("qwen3-8b", "Qwen/Qwen3-0.6B")):
        built = config(f"preset={preset}", "train.batch_size=1")
        assert (built.draft.model, built.train.accumulation_steps, built.train.batch_size) == (draft, 8, 1)
