"""The audit, the breakdowns, report.json and report.html."""

import json
import os
import shutil
from dataclasses import replace

import pytest
import runs
import tiny
import torch

from specalign.decoding.loop import Decoder
from specalign.decoding.request import RequestOutput, RoundStats
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.audit import Answer, AuditSamples, run_audit, transformers_reference
from specalign.evaluation.breakdowns import Breakdown
from specalign.evaluation.inspection import sample_answers
from specalign.evaluation.report.page import render_page
from specalign.evaluation.report.schema import read_report
from specalign.evaluation.report.wording import audit_lines
from specalign.evaluation.results import DrafterWithShape
from specalign.evaluation.samples import make_sample
from specalign.kernels.verify import verify_reference
from specalign.target import native_model

HOSTILE = '<script>document.title="ran"</script><img src=x onerror="document.title=1">&amp;{{7*7}}'
WARM = SamplingParams(1.0, 40, 0.95, 1.2)


@pytest.fixture(scope="module")
def run(zoo, tmp_path_factory):
    """Trained on rows of 64 tokens, and evaluated far beyond them."""
    home = tmp_path_factory.mktemp("report")
    rows = [{"prompt": HOSTILE, "category": HOSTILE}, {"prompt": "x" * 150, "category": "long"}, {"prompt": "Hi"}]
    (home / "<b>eval.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = tiny.write_prompts(home / "data.jsonl", 10)
    data.write_text(data.read_text() + json.dumps({HOSTILE: 1}) + "\n")
    settings = [f"run_dir={home}/run", f"target.model={zoo.folder('llama')}", f"data.path={data}", "methods=[eagle]"]
    settings += ["generate.max_new_tokens=40", "train.max_length=64", "train.max_steps=6", "serve=vllm"]
    tiny.command(*settings, f"eval.path='{home}/<b>eval.jsonl'", "eval.max_new_tokens=60", "eval.selection_rows=1")
    return home / "run"


def with_recommendation(report, **fields):
    return replace(report, recommendation=replace(report.recommendation, **fields))


def audit(zoo, sampling=WARM, count=400, verifier=None, greedy=(), dtype=torch.float32, claimed=WARM):
    """Samples with `sampling`, and audits the answers as if they had been sampled with `claimed`."""
    target = zoo.target("llama")
    proposer = StoredDrafter.open(zoo.trained("llama", "eagle3")[1]).load(target)
    decoder = Decoder(target, proposer, DraftShape.chain(2))
    decoder.rejection_sampler.verifier = verifier or decoder.rejection_sampler.verifier
    sampled = sample_answers(
        lambda prompt, length, seed: decoder.decode(prompt, length, sampling, (), seed).token_ids,
        tiny.random_prompts(4),
        count,
        seed=0,
    )

    audited = DrafterWithShape(name="eagle", method="eagle", step=1, draft_shape="chain:2")
    samples = AuditSamples(greedy=list(greedy), sampled=sampled, sampling=claimed)
    return run_audit(audited, samples, transformers_reference(zoo.reference("llama")), dtype)


@pytest.mark.slow
def test_the_sampling_test_passes_our_decoder_and_has_the_power_that_it_claims(zoo):
    correct = audit(zoo, WARM, count=1200).sampling
    assert correct.passed and correct.num_tokens == 1200 and correct.power > 0.95
    assert not audit(zoo, replace(WARM, temperature=0.75), count=1200).sampling.passed

    weak = audit(zoo, count=20)
    assert weak.sampling.power < 0.1
    assert "weak test" in audit_lines(weak)[-1]


def test_the_sampling_test_fails_a_verifier_that_accepts_too_much(zoo):
    def lenient(inputs):
        return verify_reference(replace(inputs, uniforms=inputs.uniforms * torch.tensor([0.0, 1.0])))

    sampling = SamplingParams(1.0)
    assert audit(zoo, sampling, claimed=sampling).passed
    assert not audit(zoo, sampling, verifier=lenient, claimed=sampling).passed


def test_the_sampling_test_fails_a_decoder_that_ignores_top_p(zoo):
    test = audit(zoo, SamplingParams(1.0), claimed=SamplingParams(1.0, top_p=0.95)).sampling
    assert test.p_value > test.level and test.num_excluded > 5 and not test.passed


def test_measurements_outlive_an_audit_that_cannot_run(run, tmp_path, monkeypatch):
    monkeypatch.setattr("specalign.workspace.evaluation.audit.load_weights", lambda *_: torch.empty(1 << 50))
    copied = shutil.copytree(run, tmp_path / "run")
    with pytest.raises(RuntimeError, match="allocate"):
        tiny.command(f"run_dir={copied}", "stage=evaluate", "eval.max_new_tokens=4", "eval.max_rows=1")
    (kept,) = copied.glob("earlier-reports/unaudited-*")
    assert json.loads(kept.read_text())["results"][-1]["name"] == "eagle" and runs.report(copied) == runs.report(run)


def test_the_greedy_test_tells_a_near_tie_from_a_fault(zoo):
    model = zoo.reference("llama")
    prompt = zoo.rows("llama")[0].prompt_ids
    answer = tiny.reference_answer(model, prompt, 40, repetition_penalty=WARM.repetition_penalty)
    assert audit(zoo, count=1, greedy=[Answer(prompt, answer)]).greedy.num_equal == 1
    scores = model.generate(
        torch.tensor([prompt]),
        max_new_tokens=40,
        repetition_penalty=1.2,
        output_scores=True,
        return_dict_in_generate=True,
    ).scores
    best = torch.cat(scores).topk(2)
    gaps = best.values[:, 0] - best.values[:, 1]
    for position, dtype, is_tie in [
        (gaps.argmin(), torch.bfloat16, True),
        (gaps.argmin(), torch.float32, False),
        (gaps.argmax(), torch.bfloat16, False),
    ]:
        flipped = [*answer[:position], int(best.indices[position, 1])]
        outcome = audit(zoo, count=1, greedy=[Answer(prompt, flipped)], dtype=dtype)
        (difference,) = outcome.greedy.differences
        assert (difference.position, difference.is_near_tie, outcome.passed) == (position, is_tie, is_tie)
        assert difference.logit_gap == pytest.approx(float(gaps[position]), abs=1e-3)


@tiny.needs_x86
def test_a_fault_that_plain_decoding_shares_fails_the_audit(run, tmp_path, monkeypatch, capsys):
    """It shows only past the few tokens on which the layers are tried when they are loaded."""

    def faulty_stack(layers, caches):
        def run_layers(states, native_pass):
            for layer, cache in zip(layers, caches, strict=True):
                states = layer(states, native_pass, *cache)
                states = states * (0.5 if native_pass.struct.max_entries > 40 else 1)
            return states

        return run_layers

    monkeypatch.setattr(native_model, "LayerStack", faulty_stack)
    copied = shutil.copytree(run, tmp_path / "run")
    tiny.command(f"run_dir={copied}", "stage=evaluate", "eval.max_new_tokens=8", "eval.max_rows=2")
    report = runs.report(copied)
    assert {result["matches_plain"] for result in report["results"]} == {1}
    assert not report["audit"]["passed"] and not report["recommendation"]["deploy"]
    assert "A FAULT" in capsys.readouterr().out and "<h1>Do not deploy" in (copied / "report.html").read_text()


def test_a_report_audits_its_choice_and_splits_its_figures(run):
    report = runs.report(run)
    choice = report["recommendation"]
    verdict = report["audit"]
    assert verdict["passed"] and (verdict["name"], verdict["step"]) == (choice["name"], choice["step"])
    assert (verdict["greedy"]["num_equal"], verdict["sampling"]["num_tokens"]) == (2, 16)
    assert choice["serve_command"] == runs.card_section(run / "export" / "eagle", "vLLM")
    result = report["results"][-1]
    num_rounds = sum(counts["rounds"] for counts in result["per_prompt"])
    assert [row["up_to"] for row in result["by_context_length"]] == [64, 128, 256] and len(result["by_category"]) == 3
    for breakdown in ("by_category", "by_context_length"):
        assert sum(group["num_rounds"] for group in result[breakdown]) == num_rounds
    assert result["by_trained_length"]["length"] == 64 and min(report["round_milliseconds"].values()) > 0
    assert "beyond_trained_length" in {piece["kind"] for piece in report["advice"]}
    assert StoredDrafter.open(run / "export" / "eagle").config["max_position_embeddings"] == 256


def test_rounds_are_grouped_by_where_they_ran():
    drafted = RequestOutput(
        [0] * 8, "length", [RoundStats(3, 3, 4), RoundStats(3, 1, 2), RoundStats(3, 0, 1)], 0, 0, [2, 2, 2]
    )
    plain = RequestOutput([0] * 8, "length", [RoundStats(0, 0, 1)] * 7, 0, 0, [1] * 7)
    breakdown = Breakdown(prompts=[[0] * 61], outputs=[drafted], plain=[plain])

    by_context = [(group.up_to, group.accepted_length, group.speedup) for group in breakdown.by_context_length()]
    assert by_context == [(64, 4, 2), (128, 1.5, 0.75)]
    assert breakdown.by_category(["maths"])[0].speedup == pytest.approx(7 / 6)
    by_trained_length = breakdown.by_trained_length(66)
    assert (by_trained_length.within.accepted_length, by_trained_length.beyond.accepted_length) == (3, 1)


def test_a_sample_is_coloured_by_its_rounds_and_keeps_characters_whole():
    tokenizer = tiny.make_tokenizer()
    rounds = [RoundStats(2, 2, 3), RoundStats(2, 1, 2), RoundStats(2, 1, 1)]
    output = RequestOutput(tokenizer.encode("xyzéuv")[1:], "stop", rounds, 0, 0)
    assert [(piece.kind, piece.text) for piece in make_sample(tokenizer, [5], output).pieces] == [
        ("own", "x"),
        ("accepted", "y"),
        ("accepted", "z"),
        ("accepted", "é"),
        ("corrected", "u"),
        ("accepted", "v"),
    ]


def test_a_report_reads_back_as_it_was_written(run):
    assert read_report(run / "report.json").to_json() == runs.report(run)


def test_the_archive_keeps_an_earlier_report_whole_and_the_output_ends_with_the_verdict(run, tmp_path, capsys):
    copied = shutil.copytree(run, tmp_path / "run")
    earlier = runs.report(copied) | {"added_by_hand": [1, 2]}
    del earlier["samples"]
    (copied / "report.json").write_text(json.dumps(earlier))

    tiny.command(f"run_dir={copied}", "stage=evaluate", "eval.timed=false", "eval.max_new_tokens=4", "eval.max_rows=1")
    (archived,) = copied.glob("earlier-reports/report-*")
    assert json.loads(archived.read_text()) == earlier

    *_, location, verdict, next_step = capsys.readouterr().out.strip().split("\n\n")
    assert str(copied / "report.html") in location and verdict.startswith("No recommendation. Nothing was timed")
    assert next_step.splitlines()[-1] == f"python -m specalign run_dir={copied} stage=evaluate eval.timed=true"


def test_the_page_escapes_what_users_and_models_wrote(run):
    page = (run / "report.html").read_text()
    assert page.count("&lt;script&gt;") == 3 and "&lt;b&gt;eval" in page and "{{7*7}}" in page
    assert "<script" not in page and "<img" not in page


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_in_a_browser(run, tmp_path, width):
    from playwright.sync_api import sync_playwright

    # A tiny target is never made faster, so the page for a speedup has to be given one.
    report = read_report(run / "report.json")
    faster = with_recommendation(report, deploy=True, verdict="faster", speedup=1.5, speedup_interval=[1.25, 1.75])
    slower = with_recommendation(report, deploy=False, verdict="slower")
    (tmp_path / "deploy.html").write_text(render_page(faster))
    (tmp_path / "keep.html").write_text(render_page(slower))

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": width, "height": 800})
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        for name, words in {
            "keep": ["Keep plain", "what to try"],
            "deploy": ["1.50 [1.25, 1.75]", "vllm serve"],
        }.items():
            page.goto((tmp_path / f"{name}.html").as_uri())
            assert all(word in page.inner_text("#decision") for word in words) and page.title().startswith("specalign")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("#command").bounding_box()["y"] < 700 and len(requests) == 2
        for section in ("audit", "checkpoints", "positions", "categories", "contexts", "time", "samples", "data"):
            assert page.locator(f"#{section}").is_visible()
        assert HOSTILE in page.inner_text("#samples") and page.locator("script, img").count() == 0
        background = "element => getComputedStyle(element).backgroundColor"
        kinds = ("accepted", "corrected", "own")
        assert len({page.locator(f"#samples .{kind}").first.evaluate(background) for kind in kinds}) == 3


@pytest.mark.slow
def test_the_notebook_compares_a_timed_run_with_an_untimed_one(run, tmp_path, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    for name in ("timed", "untimed"):
        shutil.copytree(run, tmp_path / name)
    settings = {"run_dir": f"{tmp_path}/untimed", "stage": "evaluate", "tracker": "none", "eval.timed": False}
    monkeypatch.setenv("SPECALIGN_SETTINGS", json.dumps(settings | {"eval.max_new_tokens": 8, "eval.audit_tokens": 16}))
    monkeypatch.setenv("PYTHONPATH", str(runs.ROOT))
    monkeypatch.setenv("SPECALIGN_RUNS", f"{tmp_path}/*")
    monkeypatch.setenv("PATH", f"{runs.BIN}{os.pathsep}{os.environ['PATH']}")
    notebook = NotebookClient(nbformat.read(runs.ROOT / "notebooks" / "compare_runs.ipynb", 4), timeout=120).execute()
    outputs = [output["data"] for cell in notebook.cells for output in cell.get("outputs", ()) if "data" in output]
    assert sum("image/png" in output for output in outputs) == 2 and "untimed: eagle" in outputs[-1]["text/plain"]
    assert runs.report(tmp_path / "untimed")["untimed_because"]
