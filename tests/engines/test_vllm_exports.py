"""Serves each export in real vLLM, with the command on its model card, and evaluates there."""

import re
import shutil

import architectures
import pytest
import real_vllm
import runs
import tiny
import torch

from specalign.data.corpus import Corpus
from specalign.decoding.shapes import NO_DRAFT

pytestmark = [pytest.mark.slow, real_vllm.needs_vllm]

NAMES = ["distill", "eagle1", "eagle3", "dflash", "dspark"]
ANSWER_LENGTH = 20


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    target = real_vllm.make_target(folder / "target")
    return tiny.export_drafters(folder, target, NAMES), target


@pytest.mark.parametrize("name", NAMES)
def test_the_cards_command_takes_the_rounds_of_our_decoder(exported, name):
    run, target = exported
    # The answers to these are drafted well for the 16 tokens that were trained on, and badly after them.
    prompts = [example.prompt_ids for example in Corpus(run / "corpus").examples("train")[:3]]
    in_vllm, ours = real_vllm.answers_and_ours(target, run / "export" / name, prompts, ANSWER_LENGTH)

    assert in_vllm == ours
    num_tokens = sum(len(token_ids) - 1 for token_ids, _ in ours)
    assert num_tokens / sum(num_rounds for _, num_rounds in ours) > 1.4


@pytest.mark.parametrize(
    "model_type",
    [
        "qwen3_5",
        "deepseek_v3",
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("qwen3_next", "glm4_moe")),
    ],
)
def test_a_tuned_mtp_head_takes_the_rounds_of_our_decoder(tmp_path, model_type):
    dtype = real_vllm.dtype_for(model_type)
    target = architectures.make_model(tmp_path / "target", model_type, dtype=dtype)
    run = tmp_path / "run"
    settings = [f"run_dir={run}", f"target.model={target}", f"data.path={tiny.write_prompts(tmp_path / 'p.jsonl', 10)}"]
    settings += ["generate.max_new_tokens=8", "train.max_steps=30", "mtp.learning_rate=3e-3", "train.precision=fp32"]
    tiny.command(*settings, "stage=mtp")
    tiny.command(*settings, "stage=export", "export.step=30")

    prompts = [example.prompt_ids for example in Corpus(run / "corpus").examples("train")]
    in_vllm, ours = real_vllm.answers_and_ours(target, run / "export/mtp", prompts, 12, real_vllm.flags_for(model_type))
    assert sum(num_rounds for _, num_rounds in ours) < 0.7 * sum(len(token_ids) - 1 for token_ids, _ in ours)

    num_same = sum(theirs == own for theirs, own in zip(in_vllm, ours, strict=True))
    print(f"{model_type}: {num_same} of {len(ours)} answers have the same tokens and rounds")
    # In bf16, rounding breaks a near-tie the other way in some answers of a random model.
    assert num_same == len(ours) or (dtype is torch.bfloat16 and num_same >= len(ours) / 2)


def test_evaluate_recommends_from_vllms_own_figures(exported, tmp_path, capsys):
    run = shutil.copytree(exported[0], tmp_path / "run")
    shutil.rmtree(run / "export")
    settings = [f"run_dir={run}", "name=eagle3", *real_vllm.settings(), "eval.max_new_tokens=6", "eval.chain_length=2"]
    with tiny.loaded_shapes() as shapes:
        tiny.command(*settings, "stage=evaluate", "eval.shapes=[chain:1]", "eval.batch_sizes=[2]")
    assert (96, 64) not in shapes  # an MLP's weight

    report = runs.report(run)
    for key in ("results", "validation_results", "sweep_results"):
        assert [(result["backend"], result["draft_shape"]) for result in report[key]] == [
            ("vllm", shape) for shape in (str(NO_DRAFT), "chain:2", "chain:1")
        ]
        assert all(result["speedup"] > 0 for result in report[key])
    assert all(result["matches_plain"] == 1 for result in report["results"])
    assert report["audit"]["passed"] and report["audit"]["sampling"]["num_tokens"] == 16

    choice = report["recommendation"]
    fastest = max(report["validation_results"][1:], key=lambda result: result["speedup"])
    assert choice["backend"] == "vllm" and choice["draft_shape"] == fastest["draft_shape"]
    assert choice["serve_command"].startswith("vllm serve")
    for text in (capsys.readouterr().out, (run / "report.html").read_text()):
        assert "In vLLM: 1 prompts" in text and re.search(r"as chain:1 .*pay.* at batch size 2", text)

    tiny.command(*settings, "stage=export")
    assert "It was measured in vLLM" in (run / "export" / "eagle3" / "README.md").read_text()
    assert all(path.suffix == ".log" for path in (run / "vllm").iterdir())
