"""Serves each export in real vLLM, with the command on its model card, and evaluates there."""

import json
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

NAMES = ["distill", "eagle1", "eagle3", "dflash", "dflash2", "dspark"]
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


def test_an_adapters_command_runs_as_printed(tmp_path):
    adapter = tmp_path / "adapter"
    tiny.make_adapter(adapter, base=real_vllm.make_target(tmp_path / "base"))
    run = tmp_path / "run"
    settings = [f"run_dir={run}", f"target.model={adapter}", f"data.path={tiny.write_prompts(tmp_path / 'p.jsonl', 6)}"]
    tiny.command(
        *settings, "stage=export", "name=eagle", "serve=vllm", "generate.max_new_tokens=12", "train.max_steps=30"
    )

    prompts = [example.prompt_ids for example in Corpus(run / "corpus").examples("train")[:3]]
    in_vllm, ours = real_vllm.answers_and_ours(adapter, run / "export/eagle", prompts, 12)
    assert in_vllm == ours and sum(num_rounds for _, num_rounds in ours) < sum(len(ids) - 1 for ids, _ in ours)


def mtp_answers(tmp_path, model_type, dtype, further_flags=()):
    """Tunes and exports a tiny model's head. Returns the target, the prompts, and vLLM's and our answers to them."""
    target = architectures.make_model(tmp_path / "target", model_type, dtype=dtype)
    run = tmp_path / "run"
    settings = [f"run_dir={run}", f"target.model={target}", f"data.path={tiny.write_prompts(tmp_path / 'p.jsonl', 10)}"]
    settings += ["generate.max_new_tokens=8", "train.max_steps=30", "mtp.learning_rate=3e-3", "train.precision=fp32"]
    tiny.command(*settings, "stage=mtp")
    tiny.command(*settings, "stage=export", "export.step=30")

    prompts = [example.prompt_ids for example in Corpus(run / "corpus").examples("train")]
    flags = [*real_vllm.flags_for(model_type), "--dtype", str(dtype).removeprefix("torch."), *further_flags]
    in_vllm, ours = real_vllm.answers_and_ours(target, run / "export/mtp", prompts, 12, flags)
    assert sum(num_rounds for _, num_rounds in ours) < 0.7 * sum(len(token_ids) - 1 for token_ids, _ in ours)
    return target, prompts, in_vllm, ours


@pytest.mark.sample(1)
@pytest.mark.parametrize("model_type", ["glm4_moe", "deepseek_v3", "qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_a_tuned_mtp_head_takes_the_rounds_of_our_decoder(tmp_path, model_type, monkeypatch):
    """vLLM's CPU build has no linear attention in fp32. The head has none, so here the target has none either."""
    text = architectures.ARCHITECTURES[model_type].text
    flags = []
    if "layer_types" in text:
        monkeypatch.setitem(text, "layer_types", ["full_attention"] * 4)
        # vLLM looks for this key outside a vision wrapper's text config.
        flags = ["--hf-overrides", json.dumps({"layer_types": text["layer_types"]})]
    _, _, in_vllm, ours = mtp_answers(tmp_path, model_type, torch.float32, flags)
    assert in_vllm == ours


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_next"])
def test_a_hybrid_with_its_tuned_head_differs_in_bf16_only_at_near_ties(tmp_path, model_type):
    target, prompts, in_vllm, ours = mtp_answers(tmp_path, model_type, torch.bfloat16)
    reference = architectures.load_reference(target).float()
    for prompt, (their_ids, _), (own_ids, _) in zip(prompts, in_vllm, ours, strict=True):
        if their_ids != own_ids:
            index = next(index for index, token in enumerate(own_ids) if token != their_ids[index])
            logits = reference(torch.tensor([prompt + own_ids[:index]])).logits[0, -1].detach()
            # An arbitrary token is about 3 standard deviations below the best.
            assert (logits[own_ids[index]] - logits[their_ids[index]]).abs() < 0.25 * logits.std()
    assert sum(num_rounds for _, num_rounds in in_vllm) < 0.8 * sum(len(token_ids) - 1 for token_ids, _ in in_vllm)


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
