"""The method in docs/adding-a-drafter.md works as printed, with no change to any other file."""

import json
import math
import os
import re
import shutil
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import runs
import tiny
from transformers import AutoModelForCausalLM

METHOD = "onestep"
NUM_NEW_TOKENS = 24

# A line that holds only a path in backticks, and the fenced block directly under it.
FILE_BLOCK = re.compile(r"^`([\w./]+)`\n```\w+\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# Runs the command line and then decodes with the export. Both need the copy of the package that has the method.
PROGRAM = """
import json
import runpy
import sys
from pathlib import Path

job = json.loads(sys.argv[1])
sys.argv = ["specalign", *job["settings"]]
runpy.run_module("specalign", run_name="__main__")

import specalign

decoder = specalign.SpeculativeDecoder.from_pretrained(job["target"], job["export"], 1, device="cpu")
result = decoder.generate(job["prompt"], job["num_new_tokens"])
decoded = {"package": specalign.__file__, "token_ids": result.token_ids, "accepted_length": result.accepted_length}
Path("decoded.json").write_text(json.dumps(decoded))
"""


def files_on_the_page():
    page = (runs.ROOT / "docs" / "adding-a-drafter.md").read_text()
    return {Path(path): text for path, text in FILE_BLOCK.findall(page)}


def copy_project_with(files, checkout):
    for folder in ("specalign", "conf", "data"):
        shutil.copytree(runs.ROOT / folder, checkout / folder)

    for path, text in files.items():
        assert not (checkout / path).exists()
        (checkout / path).parent.mkdir(exist_ok=True)
        (checkout / path).write_text(text)


@pytest.mark.slow
def test_the_example_is_one_folder_and_one_yaml_and_is_trained_evaluated_and_exported(tmp_path):
    files = files_on_the_page()
    method_folder = Path("specalign/drafters/methods") / METHOD
    assert {path for path in files if path.parent != method_folder} == {Path(f"conf/method/{METHOD}.yaml")}

    checkout = tmp_path / "checkout"
    copy_project_with(files, checkout)

    # With small weights the next token depends mostly on the last one, which a drafter can learn from few examples.
    target = tiny.make_model(tmp_path / "target", tie_word_embeddings=False, initializer_range=0.005, sharpness=100)
    prompt = tiny.chat_prompt(tiny.load(target), "A question that it was not trained on")
    run = tmp_path / "run"
    settings = [
        f"run_dir={run}",
        f"methods=[{METHOD}]",
        f"target.model={target}",
        "target.device=cpu",
        f"data.path={tiny.write_prompts(tmp_path / 'prompts.jsonl', 40)}",
        f"generate.max_new_tokens={NUM_NEW_TOKENS}",
        f"eval.max_new_tokens={NUM_NEW_TOKENS}",
        "train.max_steps=200",
        f"{METHOD}.learning_rate=1e-2",
        "eval.timed=false",  # otherwise the audit is of the fastest drafter, which may be lookup
        "tracker=none",
        *tiny.SHORT_AUDIT,
    ]
    job = {
        "settings": settings,
        "target": str(target),
        "export": str(run / "export" / METHOD),
        "prompt": prompt,
        "num_new_tokens": NUM_NEW_TOKENS,
    }
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    runs.execute(sys.executable, "-c", PROGRAM, json.dumps(job), cwd=checkout, env=environment)

    validation = runs.manifest(run, METHOD)["validation"]
    assert math.isfinite(validation["loss"])
    assert validation["accepted_length"] > 1.3

    report = runs.report(run)
    assert report["audit"]["passed"]
    assert report["audit"]["name"] == METHOD
    results = [result for result in report["results"] if result["name"] == METHOD]
    assert {result["matches_plain"] for result in results} == {1}
    assert max(result["accepted_length"] for result in results) > 1.3

    decoded = json.loads((checkout / "decoded.json").read_text())
    reference = AutoModelForCausalLM.from_pretrained(target)
    assert Path(decoded["package"]).is_relative_to(checkout)
    assert decoded["token_ids"] == tiny.reference_answer(reference, prompt, NUM_NEW_TOKENS)
    assert decoded["accepted_length"] > 1.3
    # An untrained drafter repeats the anchor, so on an answer that repeats itself it would be accepted too.
    assert all(token != next_token for token, next_token in pairwise(decoded["token_ids"]))
