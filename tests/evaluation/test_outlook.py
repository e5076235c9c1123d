"""Checks the forecast, and the verdict on whether a refresh is due."""

import re
from dataclasses import replace

import pytest
import runs
import tiny

from specalign.drafters.formats.manifest import CheckpointManifest, CurvePoint, Validation
from specalign.evaluation.report.forecast import make_forecasts
from specalign.evaluation.report.refresh import judge_refresh
from specalign.evaluation.results import DrafterWithShape, PromptCounts


def by_the_law(step):
    odds = 0.25 * (step / 10) ** 0.4
    accepted = odds / (1 + odds)
    return 1 + accepted + accepted**2 + accepted**3


def manifest(lengths_by_step, interval_width=0.0):
    last_step = max(lengths_by_step)
    last = lengths_by_step[last_step]
    return CheckpointManifest(
        name="a",
        method="eagle",
        step=last_step,
        num_steps=last_step,
        validation=Validation(last, 1.0, [0.5] * 3, [last - interval_width, last + interval_width]),
        curve=[CurvePoint(step, length) for step, length in lengths_by_step.items()],
        data_tokens=8000,
        num_epochs=2,
        recipe={"train.data_fraction": 0.25},
    )


def test_a_forecast_continues_the_law_that_its_curve_follows():
    curve = {0: 1.0} | {step: by_the_law(step) for step in (20, 40, 80, 160)}
    (forecast,) = make_forecasts([manifest(curve)])
    assert [point.tokens for point in forecast.curve] == [2000, 4000, 8000, 16000]
    assert [prediction.data_tokens for prediction in forecast.predictions] == [16000, 32000, 80000]

    widths = []
    for prediction in forecast.predictions:
        low, high = prediction.interval
        assert low < prediction.accepted_length == pytest.approx(by_the_law(160 * prediction.multiple), abs=1e-3)
        widths.append(high - low)
    assert widths == sorted(widths)

    (noisier,) = make_forecasts([manifest(curve, interval_width=0.1)])
    assert noisier.predictions[0].interval[1] - noisier.predictions[0].interval[0] > widths[0] + 0.1


def test_a_short_or_unfinished_training_has_no_forecast():
    assert make_forecasts([manifest({8: 1.2, 16: 1.3})])[0].predictions == []
    assert make_forecasts([replace(manifest({8: 1.2, 16: 1.3, 32: 1.4}), num_steps=64)]) == []


@pytest.mark.parametrize(
    ("new_rounds", "verdict"),
    [([30, 32, 29, 31], "due"), ([20, 21, 19, 20], "not_due"), ([12, 35, 14, 33], "unclear"), ([30, 31], "unclear")],
)
def test_a_refresh_is_due_only_for_a_clear_fall(new_rounds, verdict):
    def answers(rounds):
        return [
            PromptCounts(answer="", tokens=41, rounds=count, prefill_seconds=0, decode_seconds=0) for count in rounds
        ]

    drafter = DrafterWithShape(name="a", method="eagle", step=1, draft_shape="chain:3")
    refresh = judge_refresh(drafter, answers(new_rounds), answers([20, 19, 21, 20]))
    assert (refresh.verdict, refresh.own_accepted_length) == (verdict, 2)


def test_the_report_plots_the_curve_and_judges_new_traffic(zoo, tmp_path, capsys):
    run = tmp_path / "run"
    settings = [f"target.model={zoo.folder('llama')}", f"data.path={tiny.write_prompts(tmp_path / 'own.jsonl', 12)}"]
    settings += ["generate.max_new_tokens=8", "eval.max_new_tokens=8", "eval.shapes=[]", "train.max_steps=32"]
    new = tiny.write_prompts(tmp_path / "new.jsonl", 3, prefix="Other")
    tiny.command(f"run_dir={run}", *settings, "stage=evaluate", "name=medusa", f"eval.path={new}")

    report = runs.report(run)
    (forecast,) = report["forecasts"]
    assert [point["step"] for point in runs.manifest(run, "medusa")["curve"]] == [8, 16, 32]
    assert [prediction["multiple"] for prediction in forecast["predictions"]] == [2, 10]
    assert forecast["curve"][-1]["accepted_length"] == report["checkpoints"][-1]["validation"]["accepted_length"]
    assert (report["refresh"]["num_new_prompts"], report["refresh"]["num_own_prompts"]) == (3, 1)

    page = (run / "report.html").read_text()
    assert (page.count('<circle class="measured"'), page.count('<circle class="predicted"')) == (3, 2)
    for text in (page, capsys.readouterr().out):
        assert "A refresh may be due" in text and re.search(r"\] with 10 times the data", text)
