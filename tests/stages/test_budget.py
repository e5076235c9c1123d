"""Checks what a budget chooses, stores and leaves to the user. A made-up clock stands in for the machine's speed."""

import json
import time
from dataclasses import replace

import pytest
import runs
import tiny

from specalign import UserError
from specalign.data.corpus import Corpus
from specalign.data.journal import Journal
from specalign.generation import synthetic
from specalign.planning.allocation import MAX_EPOCHS, SizeCosts, best_num_rows, choose_method, training_settings_for
from specalign.planning.roofline import DeviceSpeed
from specalign.stages.trials import Trials
from specalign.training.loop import Trainer
from specalign.utils.durations import parse_duration

ANSWER_SECONDS = 10
STEP_SECONDS = 20


class Clock:
    """Advances by a fixed time for each answer and each training step, and hardly at all otherwise."""

    def __init__(self, monkeypatch):
        self.offset = 0
        for name in ("time", "perf_counter"):
            monkeypatch.setattr(time, name, lambda real=getattr(time, name): real() + self.offset)  # noqa: B008
        self._charge(monkeypatch, Journal, "append", ANSWER_SECONDS)
        self._charge(monkeypatch, Trainer, "_accumulate", STEP_SECONDS)

    def _charge(self, monkeypatch, owner, name, seconds):
        original = getattr(owner, name)

        def charged(*arguments):
            self.offset += seconds
            return original(*arguments)

        monkeypatch.setattr(owner, name, charged)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(DeviceSpeed, "of_device", lambda *_: DeviceSpeed("a slow device", 1e6, 1e6))
    monkeypatch.setattr(synthetic, "MAX_PROMPT_TOKENS", 12)
    return Clock(monkeypatch)


@pytest.fixture
def settings(tmp_path):
    target = tiny.make_model(tmp_path / "target", tokenizer=tiny.make_ascii_tokenizer(), sharpness=1)
    data = tiny.write_prompts(tmp_path / "data.jsonl", 400)
    short = ["generate.max_new_tokens=6", "eval.shapes=[]"]
    return [f"run_dir={tmp_path}/run", f"target.model={target}", f"data.path={data}", *short]


def stored(run):
    return json.loads((run / "budget.json").read_text())


def test_a_budget_is_spent_on_one_method_and_a_second_command_repeats_nothing(settings, clock, tmp_path, caplog):
    run = tmp_path / "run"
    tiny.command(*settings, "budget=50m")
    assert 0.8 * 3000 < clock.offset < 3000

    choices = stored(run)["choices"]
    (method,) = choices["methods"]
    assert [path.name for path in (run / "export").iterdir()] == [method]
    assert caplog.text.count("its final speedup is estimated") == 3
    assert 32 < choices["data.max_rows"] == Corpus(run / "corpus").manifest.num_rows < 400
    assert f"{method}.epochs={choices[f'{method}.epochs']}" in caplog.text
    assert "generate.max_new_tokens" not in choices and not (run / ".trials").exists()

    spent = clock.offset
    report = (run / "report.json").read_bytes()
    tiny.command(*settings, "budget=50m")
    assert clock.offset == spent and (run / "report.json").read_bytes() == report


def test_synthetic_prompts_follow_the_given_ones_and_new_rows_are_taken_up(settings, clock, tmp_path):
    run = tmp_path / "run"
    tiny.write_prompts(tmp_path / "data.jsonl", 12)
    command = [*settings, "stage=medusa", "budget=25m"]
    tiny.command(*command)

    corpus = Corpus(run / "corpus")
    assert 0.7 * 1500 < clock.offset < 1500
    assert corpus.manifest.num_synthetic_rows == corpus.manifest.num_rows - 12 > 0
    assert len(corpus.examples("test")) == 4 and not corpus.is_synthetic(corpus.examples("test").row_ids()).any()

    tiny.write_prompts(tmp_path / "data.jsonl", 20)
    tiny.command(*command)
    assert Corpus(run / "corpus").manifest.reading.rows == 20
    assert runs.steps(run, "medusa")[0] == 0 and clock.offset < 3000


def test_every_bundled_prompt_is_used_before_the_target_writes_one(settings, clock, tmp_path):
    settings = [setting for setting in settings if not setting.startswith("data.path")]
    tiny.command(*settings, "stage=medusa", "train.max_steps=1", "data.max_skipped=1", "budget=70m")
    manifest = Corpus(tmp_path / "run/corpus").manifest
    assert manifest.reading.rows == 300 and manifest.num_synthetic_rows > 0 and clock.offset < 4200


def test_chats_of_several_kept_turns_do_not_overrun(settings, clock, tmp_path):
    def chat(index):
        return [{"role": role, "content": f"{index} {turn}"} for turn in range(4) for role in ("user", "assistant")]

    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"messages": chat(index)}) + "\n" for index in range(12)))
    tiny.command(*settings, "stage=medusa", "data.answers=keep", "budget=25m")
    assert Corpus(tmp_path / "run/corpus").manifest.num_synthetic_rows > 0 and clock.offset < 1500


def test_a_budget_for_a_new_target_holds_out_nothing_that_the_old_drafter_trained_on(settings, clock, tmp_path):
    run = tmp_path / "run"
    tiny.write_prompts(tmp_path / "data.jsonl", 150)
    tiny.command(*settings, "stage=medusa", "train.max_steps=1", "data.max_held_out=12", "medusa.vocab_size=99")
    trained_on = set(Corpus(run / "corpus").examples("train").prompt_keys())

    clock.offset = 0  # a command takes its starting time from the real clock
    target = tiny.make_model(tmp_path / "new", seed=1, tokenizer=tiny.make_ascii_tokenizer(), sharpness=1)
    tiny.command(
        *settings, "stage=medusa", f"target.model={target}", "overwrite=true", "train.learning_rate=1e-3", "budget=50m"
    )
    corpus = Corpus(run / "corpus")
    assert corpus.manifest.grown_from and runs.steps(run, "medusa")[0] == 0
    assert trained_on.isdisjoint(
        key for split in ("validation", "test") for key in corpus.examples(split).prompt_keys()
    )


@pytest.mark.parametrize("change", ["other prompts", "rows in front"])
def test_prompts_that_were_not_simply_appended(settings, clock, tmp_path, change):
    data = tiny.write_prompts(tmp_path / "data.jsonl", 60)
    tiny.command(*settings, "stage=generate")
    earlier = Corpus(tmp_path / "run/corpus").id
    old_rows = data.read_text() if change == "rows in front" else ""
    data.write_text(tiny.write_prompts(data, 40, prefix="Other").read_text() + old_rows)

    tiny.command(*settings, "stage=medusa", "overwrite=true", "data.synthetic_rows=0", "budget=12m")
    manifest = Corpus(tmp_path / "run/corpus").manifest
    assert (earlier in manifest.own_ids) == bool(old_rows) and manifest.num_rows in (
        (100,) if old_rows else range(32, 41)
    )
    assert stored(tmp_path / "run")["seconds_per_given_row"] == pytest.approx(ANSWER_SECONDS, rel=0.2)


def test_the_users_settings_win_and_an_overrun_is_announced(settings, clock, tmp_path, caplog):
    own = ["methods=[eagle,medusa]", "data.max_rows=10", "train.max_steps=3", "eagle.vocab_size=100", "eval.max_rows=1"]
    tiny.command(*settings, *own, "budget=1m")

    run = tmp_path / "run"
    assert "overrun its budget" in caplog.text
    assert Corpus(run / "corpus").manifest.num_rows == 10
    assert runs.steps(run, "eagle") == runs.steps(run, "medusa") == [3]
    assert runs.manifest(run, "eagle")["recipe"]["eagle.vocab_size"] == 100


def test_a_method_that_is_clearly_behind_is_given_up(settings, clock, tmp_path, monkeypatch):
    time_drafter = Trials.time_drafter

    def rigged(self, drafter, *arguments):
        trial = time_drafter(self, drafter, *arguments)
        length = 3 if drafter.method == "medusa" else 1.1
        return replace(trial, rates=replace(trial.rates, accepted_length=length, rounds={"chain:3": 1}))

    monkeypatch.setattr(Trials, "time_drafter", rigged)
    tiny.command(*settings, "budget=15m", "data.max_rows=10", "train.max_steps=2")
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["medusa"]


def test_cheap_steps_do_not_make_up_for_a_corpus_that_cannot_grow(settings, clock, tmp_path, monkeypatch):
    time_drafter = Trials.time_drafter

    def rigged(self, drafter, estimated, seconds):
        trial = time_drafter(self, drafter, estimated, seconds)
        speed = 1000 if drafter.method == "medusa" else 1
        per_token = trial.rates.per_trained_token / speed
        rates = replace(trial.rates, accepted_length=1.25, rounds={"chain:3": 1}, per_trained_token=per_token)
        return replace(trial, rates=rates)

    monkeypatch.setattr(Trials, "time_drafter", rigged)
    tiny.command(*settings, "budget=15m", "data.max_rows=20")
    assert stored(tmp_path / "run")["choices"]["methods"] == ["eagle"]


@pytest.mark.parametrize(("owner", "name", "call"), [(Journal, "append", 40), (Trainer, "_accumulate", 12)])
def test_a_resumed_command_keeps_its_choices(settings, clock, tmp_path, monkeypatch, owner, name, call):
    run = tmp_path / "run"
    command = [*settings, "stage=medusa", "budget=25m"]
    original = getattr(owner, name)
    calls = iter(range(1, call))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(owner, name, lambda *arguments: 1 / next(calls, 0) and original(*arguments))
        tiny.command(*command)
    earlier = stored(run)
    assert earlier["phase"] == ("generate" if owner is Journal else "train")

    if owner is Journal:
        with pytest.raises(UserError, match="answers from another command"):
            tiny.command(*command, "budget=5m")
    tiny.command(*command)
    choices = stored(run)["choices"]
    kept = {key: value for key, value in earlier["choices"].items() if owner is Trainer or key != "data.max_rows"}
    assert {key: choices[key] for key in kept} == kept
    assert stored(run)["phase"] == "finished" and clock.offset < 1.1 * 1500


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (["budget=45"], "no duration"),
        (["budget=0m"], "no duration"),
        (["budget=1h", "stage=evaluate"], "budget is for stage=all"),
        (["budget=1h", "eagle.layers=[99]"], "eagle.layers must be"),
    ],
)
def test_a_mistake_shows_before_any_work(settings, tmp_path, mistake, message):
    with pytest.raises(UserError, match=message):
        tiny.command(*settings, *mistake)
    assert not (tmp_path / "run").exists()


def test_durations():
    assert [parse_duration("budget", text) for text in ("90s", "45m", "1.5h", "1h30m", "2d")] == [
        90,
        2700,
        5400,
        5400,
        172800,
    ]


def test_the_dearer_an_answer_is_the_more_epochs_it_gets():
    def epochs(answer_seconds):
        def costs(num_rows):
            return SizeCosts(fixed=answer_seconds * num_rows, epochs=[num_rows])

        return costs(best_num_rows(100_000, fewest=10, most=10**7, costs=costs)).affordable_epochs(100_000)[0]

    assert 1 <= epochs(0.01) < 1.5 < epochs(2) < epochs(10) < epochs(1000) <= MAX_EPOCHS


def test_the_preferred_method_stays_unless_it_is_clearly_behind():
    assert choose_method({"first": 1.5, "second": 1.6}) == "first"
    assert choose_method({"first": 1.2, "second": 1.55, "third": 1.6}) == "second"


def test_every_rank_gets_rows_of_a_step():
    settings = training_settings_for(num_tokens=1e9, batch_size=4, num_ranks=16)
    assert settings["train.accumulation_steps"] == 16 and settings["train.strategy"] == "zero2"
