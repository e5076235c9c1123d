"""Trains one EAGLE-3 drafter for peer.py, with speculators or with specalign, and records what it cost.

The seconds are CPU time, from building the drafter to its last step.
"""

import math
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from datasets import Dataset
from safetensors.torch import save_file

from specalign.cli.compose import compose_command
from specalign.data.batches import make_batch
from specalign.drafters.formats.manifest import CheckpointManifest
from specalign.drafters.registry import get_method
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.training.checkpoints import save_checkpoint
from specalign.training.schedule import Schedule
from specalign.utils.digests import digest
from specalign.utils.files import read_json, staged_folder, write_json
from specalign.utils.memory import reuse_freed_memory
from specalign.workspace.recipes import training_recipe
from specalign.workspace.run import Run
from specalign.workspace.trainer_setup import build_trainer, sample_for_fitting
from specalign.workspace.training_inputs import TrainingInputs

_FOLDER = "peer"  # inside the run
_PEER_SEQUENCE_LENGTH = 512  # speculators packs each step's rows into this many tokens
_NUM_TIMING_STEPS = 12
_PLANNED_SHARE = 0.9  # of the seconds, since a step's time is known only roughly

_PEER_FLAGS = [
    *("--speculator-type", "eagle3"),
    *("--hidden-states-dtype", "float32"),
    *("--draft-attn-impl", "sdpa"),
    *("--loss-implementation", "eager"),
    *("--num-workers", "0"),
    *("--on-missing", "raise"),
    *("--total-seq-len", str(_PEER_SEQUENCE_LENGTH)),
    "--no-resume-from-checkpoint",
]


@dataclass(frozen=True)
class Trained:
    folder: str
    seconds: float
    num_tokens: int  # answer tokens, with repeats


def open_run(run_dir: Path, *overrides: str) -> Run:
    settings = [f"run_dir={run_dir}", "stage=eagle", "tracker=none", "draft.compress=false", *overrides]
    return Run(compose_command(settings).config)


def write_peer_data(run: Run) -> list[str]:
    """Writes the training rows and their hidden states in speculators' layout. Returns the flags that read them."""
    folder = run.folder / _FOLDER / "data"
    settings = run.config.method("eagle")
    layer_ids = get_method("eagle").prepare(settings, run.source, None)
    with closing(TrainingInputs(run, layer_ids)) as inputs:
        num_rows = len(inputs.examples)
        if not folder.exists():
            with staged_folder(folder) as staging:
                _write_rows(run, inputs, layer_ids, staging)

    return [
        *_PEER_FLAGS,
        *("--verifier-name-or-path", str(run.source.folder)),
        *("--data-path", str(folder)),
        *("--train-data-ratio", str((num_rows + 0.5) / (num_rows + 1))),
        *("--draft-vocab-size", str(settings.vocab_size)),
        *("--target-layer-ids", *map(str, layer_ids)),
    ]


def _write_rows(run: Run, inputs: TrainingInputs, layer_ids: tuple[int, ...], folder: Path) -> None:
    # speculators insists on a validation row of its own, which comes last.
    examples = [*inputs.examples, inputs.validation_examples[0]]
    # It trains on the target's distribution after each token of the loss mask, so an answer's last token is left out.
    rows = [
        {"input_ids": example.input_ids[:-1], "loss_mask": example.loss_mask[:-1], "seq_len": example.num_inputs}
        for example in examples
    ]
    Dataset.from_list(rows).with_format("torch").save_to_disk(folder)

    answer_tokens = (token for example in inputs.examples for token in example.input_ids[len(example.prompt_ids) :])
    torch.save(dict(Counter(answer_tokens)), folder / "token_freq.pt")

    norm_weight = run.target.model.get_decoder().norm.weight
    (folder / "hidden_states").mkdir()
    for index, example in enumerate(examples):
        by_layer = make_batch([example], layer_ids, inputs.hidden_states).hidden_states
        # speculators applies the target's final norm itself.
        states = [*(by_layer[layer_id] for layer_id in layer_ids), by_layer[FINAL_LAYER_ID] / norm_weight]
        tensors = {"hidden_states": torch.stack(states, dim=2)[0], "token_ids": torch.tensor(example.input_ids[:-1])}
        save_file(tensors, folder / "hidden_states" / f"hs_{index}.safetensors")


def train_peer(run_dir: Path, name: str, python: str, flags: list[str]) -> Trained:
    folder = run_dir / _FOLDER / f"{name}-{digest(flags)}"
    cost_file = folder / "cost.json"
    if not cost_file.exists():
        folder.mkdir(exist_ok=True)
        worker = Path(__file__).with_name("peer_worker.py")
        command = [python, str(worker), str(cost_file), *flags, "--save-path", str(folder)]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
        with (folder / "log.txt").open("w") as log:
            if subprocess.run(command, stdout=log, stderr=log, env=environment, cwd=folder).returncode:
                sys.exit(f"speculators failed; see {log.name}.")
    return Trained(str(folder / "0"), **read_json(cost_file))


def train_ours(
    run_dir: Path, name: str, overrides: list[str], max_tokens: float = math.inf, max_seconds: float = math.inf
) -> Trained:
    """Trains for as many steps as one of the two limits allows."""
    run = open_run(run_dir, *overrides)
    name += "-" + digest([training_recipe(run, "eagle", run.corpus), str(max_tokens), str(max_seconds)])
    cost_file = run_dir / _FOLDER / name / "cost.json"
    if cost_file.exists():
        return Trained(**read_json(cost_file))

    reuse_freed_memory()
    layer_ids = get_method("eagle").prepare(run.config.method("eagle"), run.source, None)
    with closing(TrainingInputs(run, layer_ids)) as inputs:
        if math.isfinite(max_tokens):
            num_steps = 1
            while _count_tokens(run, inputs, num_steps + 1) <= max_tokens:
                num_steps += 1
        else:
            setup, per_step, _ = _train(run, inputs, name, _NUM_TIMING_STEPS)
            num_steps = max(1, int((_PLANNED_SHARE * max_seconds - setup) / per_step))

        setup, per_step, folder = _train(run, inputs, name, num_steps)
        trained = Trained(str(folder), setup + num_steps * per_step, _count_tokens(run, inputs, num_steps))
    write_json(cost_file, asdict(trained))
    return trained


def _schedule(run: Run, inputs: TrainingInputs, num_steps: int) -> Schedule:
    settings = replace(run.config.train, max_steps=num_steps)
    return Schedule(settings, run.config.method("eagle"), len(inputs.examples), run.config.seed)


def _count_tokens(run: Run, inputs: TrainingInputs, num_steps: int) -> int:
    """Counts the answer tokens of the steps, and those to which the initial weights are fitted."""
    schedule = _schedule(run, inputs, num_steps)
    label_counts = inputs.examples.num_labels()
    num_fitted = sum(sum(example.loss_mask) for example in sample_for_fitting(inputs.examples))
    return num_fitted + sum(int(label_counts[schedule.rows(step)].sum()) for step in range(1, num_steps + 1))


def _train(run: Run, inputs: TrainingInputs, name: str, num_steps: int) -> tuple[float, float, Path]:
    """Returns the seconds of building the drafter, the mean seconds of a step, and the checkpoint."""
    method = get_method("eagle")
    start_time = time.process_time()
    trainer = build_trainer(run, method, inputs.examples, inputs.head, inputs.hidden_states)
    built_time = time.process_time()
    for _ in trainer.steps(inputs.examples, _schedule(run, inputs, num_steps)):
        pass
    per_step = (time.process_time() - built_time) / num_steps

    manifest = CheckpointManifest(name=name, method=method.name, step=num_steps)
    return built_time - start_time, per_step, save_checkpoint(run.folder / _FOLDER, method, trainer.module, manifest)
