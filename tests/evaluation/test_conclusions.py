"""What a report concludes from its figures: the recommendation, the advice, and the terminal's last lines."""

import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import tiny

from specalign.cli.compose import compose_command
from specalign.data.manifest import SplitCounts
from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.formats.manifest import CheckpointManifest, ExportManifest, Validation, write_manifest
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.audit import Audit, GreedyTest, SamplingTest
from specalign.evaluation.figures import result_from_outputs
from specalign.evaluation.report.advice import advise
from specalign.evaluation.report.closing import render_closing
from specalign.evaluation.report.recommendation import recommend
from specalign.evaluation.report.schema import Advice, DataSummary, PromptId, Report
from specalign.evaluation.report.wording import decision, headline
from specalign.evaluation.results import GroupFigures, Result, Setup, TrainedLengthFigures
from specalign.evaluation.timing import benchmark_interleaved
from specalign.export.measured import with_measurements
from specalign.target.identity import ModelIdentity

SETUP = Setup(name="a", method="eagle", step=1, draft_shape="chain:3", dataset="d", temperature=0)
FASTER = Result(**vars(SETUP), accepted_length=2.0, speedup=1.5, verdict="faster", num_prompts=1, num_tokens=9)
SLOWER = replace(FASTER, speedup=0.5, verdict="slower")
CHECKPOINT = CheckpointManifest(name="a", method="eagle", step=1, corpus="id")
SETTINGS = {"seed": 7, "timed": True, "max_rows": 2, "chain_length": 3, "max_new_tokens": 8}


def make_audit(greedy_passed=True, sampling_passed=True):
    greedy = GreedyTest(passed=greedy_passed, num_answers=1, num_equal=1, num_tokens=9, differences=[])
    sampling = SamplingTest(
        passed=sampling_passed,
        temperature=1.0,
        top_k=None,
        top_p=None,
        repetition_penalty=1.0,
        num_tokens=9,
        num_excluded=0,
        p_value=0.5,
        level=0.001,
        power=1.0,
        power_against="",
    )
    return Audit(
        name="a",
        method="eagle",
        step=1,
        draft_shape="chain:3",
        reference="",
        passed=greedy_passed and sampling_passed,
        greedy=greedy,
        sampling=sampling,
    )


# One checkpoint, trained on plenty of data, which is slower than plain decoding.
REPORT = Report(
    serve="specalign",
    target=ModelIdentity("target", None, "fingerprint"),
    draft=None,
    corpus="id",
    checkpoints=[CHECKPOINT],
    settings=SETTINGS,
    prompts=[PromptId(0, "general"), PromptId(1, "general")],
    hardware={},
    untimed_because=None,
    dtype="float32",
    software={},
    recommendation=recommend([SLOWER], [SLOWER]),
    results=[SLOWER],
    validation_results=[SLOWER],
    audit=make_audit(),
    round_milliseconds=None,
    samples=[],
    data=DataSummary(splits={"train": SplitCounts(rows=10**5, answer_tokens=10**7, cut_off=0)}),
    num_seen_prompts=0,
    kernel_path={},
    definitions={},
    inputs="",
)


def test_a_drafter_as_costly_as_the_target_is_reported_as_slower(zoo):
    target = tiny.load(zoo.folder("llama"))
    proposer = StoredDrafter.open(zoo.draft("llama")).load(target)
    passes = []
    for model in (target, proposer.draft):
        model.head.embedding.register_forward_pre_hook(lambda *_: passes.append(1))

    decoders = [Decoder(target, each, DraftShape.chain(3), clock=lambda: len(passes)) for each in (None, proposer)]
    plain, drafted = benchmark_interleaved(decoders, tiny.random_prompts(4), 16, SamplingParams(), (), 0, "")
    results = [
        result_from_outputs(replace(SETUP, name=name, method=name), outputs, plain, is_greedy=True)
        for name, outputs in (("plain", plain), ("distill", drafted))
    ]
    assert results[0].tokens_per_second == 1 and results[1].speedup < 0.5 and results[1].verdict == "slower"

    report = replace(REPORT, recommendation=recommend(results, results))
    assert headline(report) == "Keep plain decoding" and "slower than plain" in decision(report)


def test_the_choice_ignores_the_evaluation_prompts():
    def result(name, speedup):
        return replace(FASTER, name=name, method=name, speedup=speedup)

    choice = recommend([result("a", 1.5), result("b", 1.2)], [result("a", 1.1), result("b", 3.0)])
    assert (choice.name, choice.speedup) == ("a", 1.1)


@pytest.mark.parametrize(("accepted_length", "expected"), [(1.31, "lookup"), (1.4, "a")])
def test_a_drafter_that_adds_nothing_to_lookup_is_not_chosen(accepted_length, expected):
    lookup = replace(FASTER, name="lookup", method="lookup", draft_shape="auto", accepted_length=1.3, speedup=1.2)
    with_lookup = replace(FASTER, draft_shape="auto+lookup", accepted_length=accepted_length, speedup=1.25)

    assert recommend([lookup, with_lookup], [lookup, with_lookup]).name == expected


@pytest.mark.parametrize(
    ("speedups", "expected"),
    [
        ({"a chain:3": 1.5, "a auto": 1.45}, "a auto"),
        ({"a chain:3": 1.5, "a auto": 1.4}, "a chain:3"),
        ({"a chain:3": 1.5, "b auto": 1.49}, "a chain:3"),
        ({"a chain:3": 1.5, "a auto": 1.45, "b auto": 1.49}, "b auto"),
        ({"a chain:3": 1.04, "a auto": 0.995}, "a chain:3"),
    ],
)
def test_a_near_tie_between_a_drafters_shapes_goes_to_the_adaptive_one(speedups, expected):
    results = []
    for label, speedup in speedups.items():
        name, shape = label.split()
        results.append(replace(FASTER, name=name, draft_shape=shape, speedup=speedup))

    choice = recommend(results, results)
    assert f"{choice.name} {choice.draft_shape}" == expected


def test_an_export_has_the_recommended_adaptive_shape_and_keeps_its_chain_for_engines():
    results = [
        replace(FASTER, name="lookup", method="lookup", draft_shape="auto", accepted_length=1.3, speedup=1.2),
        replace(FASTER, draft_shape="auto+lookup", accepted_length=1.31, speedup=1.25),
        replace(FASTER, draft_shape="auto", speedup=1.23),
        replace(FASTER, draft_shape="chain:2", speedup=1.24),
    ]
    report = replace(REPORT, results=results, validation_results=results)

    export = with_measurements(ExportManifest(draft_length=3), CHECKPOINT, report)
    assert export.measured["adaptive_shape"] == recommend(results, results).draft_shape == "auto"
    assert (export.draft_shape, export.draft_length) == ("chain:2", 2)


@pytest.mark.parametrize(
    ("method", "path", "expected"),
    [
        ("eagle", "compressed", True),
        ("eagle", "partly compressed (why)", True),
        ("mtp", "partly compressed (why)", False),
        ("eagle", "stored (as requested)", False),
    ],
)
def test_an_export_says_whether_its_own_drafter_was_compressed(method, path, expected):
    checkpoint = replace(CHECKPOINT, method=method)
    report = replace(REPORT, checkpoints=[checkpoint], validation_results=[], kernel_path={"drafters": path})

    assert with_measurements(ExportManifest(draft_length=3), checkpoint, report).measured["is_compressed"] is expected


@pytest.mark.parametrize(
    ("curve", "figures", "lengths", "expected"),
    [
        ([2.0, 2.01], (2.0, 1.6, "faster"), (2.0, None), []),
        ([1.8, 2.0], (2.0, 1.6, "faster"), (2.0, None), ["still improving"]),
        ([2.0, 1.8], (2.0, 1.6, "faster"), (2.0, None), ["not more epochs"]),
        ([2.0, 2.0], (2.4, 0.8, "slower"), (2.0, None), ["as long as 3.0 plain tokens"]),
        ([2.0, 2.0], (1.1, 0.9, "slower"), (2.0, None), ["Too few drafts"]),
        ([2.0, 2.0], (2.0, 1.6, "faster"), (2.3, 1.1), ["falls from 2.30 to 1.10"]),
    ],
)
def test_advice_follows_the_figures(curve, figures, lengths, expected):
    def group(length):
        return GroupFigures(num_prompts=1, num_rounds=50, accepted_length=length, speedup=None) if length else None

    accepted_length, speedup, verdict = figures
    split = TrainedLengthFigures(length=64, within=group(lengths[0]), beyond=group(lengths[1]))
    result = replace(FASTER, accepted_length=accepted_length, speedup=speedup, verdict=verdict, by_trained_length=split)
    checkpoints = [
        replace(CHECKPOINT, step=step, validation=Validation(length)) for step, length in enumerate(curve, start=1)
    ]
    results = [replace(result, step=checkpoint.step) for checkpoint in checkpoints]

    advice = advise(replace(REPORT, results=results, checkpoints=checkpoints, recommendation=None))
    assert len(advice) == len(expected)
    assert all(words in piece.text for words, piece in zip(expected, advice, strict=True))


def closing(report, run_dir):
    return render_closing(report, run_dir, run_dir / "report.html", run_dir / "export").splitlines()


def advised(kind):
    return {"advice": [Advice(kind, "")]}


@pytest.mark.parametrize(
    ("changes", "overrides"),
    [
        ({"audit": make_audit(sampling_passed=False)}, "stage=evaluate seed=8"),
        (
            {"audit": make_audit(greedy_passed=False)},
            "stage=evaluate target.layer_kernel=stock target.linear_kernel=stock",
        ),
        ({"untimed_because": "x", "settings": SETTINGS | {"timed": False}}, "stage=evaluate eval.timed=true"),
        ({"untimed_because": "x"}, "stage=evaluate target.shard=false"),
        (advised("more_prompts"), "stage=evaluate eval.max_rows=8"),
        (advised("more_prompts") | {"prompts": []}, "stage=evaluate eval.path=MORE_PROMPTS eval.max_rows=null"),
        (advised("costly_draft"), "stage=evaluate eval.chain_length=1 eval.shapes=[chain:2,auto]"),
        (advised("low_acceptance"), "stage=all data.path=MORE_PROMPTS overwrite=true"),
        ({"checkpoints": [], "recommendation": None}, "stage=all"),
    ],
)
def test_with_nothing_to_deploy_the_last_line_is_a_command_that_parses(tmp_path, changes, overrides):
    run_dir = tmp_path / """it's a "run", (really) $x"""
    report = replace(REPORT, **changes)
    lines = closing(report, run_dir)
    assert str(run_dir / "report.html") in lines[0] and lines[2].startswith(headline(report))

    words = shlex.split(lines[-1])
    assert words[:3] == ["python", "-m", "specalign"] and words[4:] == overrides.split()
    config = compose_command([*words[3:], "target.model=target"]).config
    assert Path(config.run_dir) == run_dir


def test_the_serve_command_comes_last_after_a_note_on_any_export_that_it_lacks(tmp_path):
    choice = replace(recommend([FASTER], [FASTER]), serve_command="serve it", serve_note="A note.")
    report = replace(REPORT, recommendation=choice)
    export_command = f"`python -m specalign run_dir={tmp_path} stage=export name=a`"

    *_, note, missing, command = closing(report, tmp_path)
    assert (note, command) == ("A note.", "serve it") and "does not exist yet" in missing and export_command in missing

    write_manifest(tmp_path / "export" / "a", replace(CHECKPOINT, step=2))
    assert "another checkpoint" in closing(report, tmp_path)[-2]

    write_manifest(tmp_path / "export" / "a", CHECKPOINT)
    assert closing(report, tmp_path)[-2:] == ["A note.", "serve it"]

    lookup = replace(choice, name="lookup", method="lookup", step=None, serve_note="")
    assert closing(replace(report, recommendation=lookup), tmp_path)[-2:] == ["", "serve it"]
