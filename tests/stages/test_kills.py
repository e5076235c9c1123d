"""kill -9 at seeded random moments always ends in the corpus and the weights of an uninterrupted run.

The environment variable KILLS sets the number of kills.
"""

import multiprocessing
import os
import random
import shutil
import time

import pytest
import runs
import tiny
import torch

from specalign.data.corpus import Corpus

pytestmark = pytest.mark.slow


def train_all(*settings):
    for stage in ("distill", "eagle", "medusa"):
        tiny.command(*settings, f"stage={stage}")


def test_kills(zoo, tmp_path):
    # Children of this server start with their imports done, so the kills land in the work.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["specalign.stages.pipeline", "specalign.drafters.methods.distill.export", "datasets"]
    )
    settings = [f"target.model={zoo.folder('llama')}", f"draft.model={zoo.draft('llama')}"]
    settings += [f"data.path={tiny.write_prompts(tmp_path / 'data.jsonl', 90)}", "eagle.variant=eagle1"]
    settings += ["generate.max_new_tokens=24", "generate.batch_size=3", "generate.temperature=1"]
    settings += [
        "corpus.feature_cache_gb=0.002",
        "train.max_steps=24",
        "train.save_every=2",
        "train.keep_checkpoints=2",
    ]

    def has_ended(phase, folder):
        return (folder / "corpus").exists() if phase == "generate" else 24 in runs.steps(folder, "medusa")

    def run(folder, phase="generate", kill_after=None):
        """Returns how long each phase took, from `phase` on. The kill is timed from that phase's start."""
        process = context.Process(target=train_all, args=[f"run_dir={folder}", *settings])
        process.start()
        runs.wait_for((folder / ("run.json" if phase == "generate" else "corpus")).exists)
        started = time.monotonic()
        if kill_after is None:
            runs.wait_for((folder / "corpus").exists)
        generated = time.monotonic()
        process.join(kill_after)
        process.kill()
        process.join()
        assert process.exitcode == 0 or (kill_after is not None and process.exitcode == -9)
        return {"generate": generated - started, "training": time.monotonic() - generated}

    expected = tmp_path / "uninterrupted"
    num_kills = int(os.environ.get("KILLS", 5))
    seconds = run(expected)
    for seed in range(num_kills):
        # A quarter of the kills are aimed at generating, whatever its share of the time on this machine.
        folder = tmp_path / str(seed)
        phase = "training" if seed % 4 else "generate"
        moment = seconds[phase] * random.Random(seed).random()
        run(folder, phase, moment)
        while has_ended(phase, folder):
            # The machine was faster this time, and the kill came too late to count.
            shutil.rmtree(folder)
            moment *= 0.7
            run(folder, phase, moment)
        run(folder)
        assert Corpus(folder / "corpus").id == Corpus(expected / "corpus").id
        torch.testing.assert_close(runs.weights(folder), runs.weights(expected), rtol=0, atol=0)
