"""Measures how training's peak private memory and its time to the first step grow with the corpus. Linux only.

It trains EAGLE for a tiny random model on synthetic examples, through the real command line.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from specalign.data.corpus import write_corpus
from specalign.data.example import Example
from specalign.data.manifest import CorpusOrigin, read_corpus_manifest
from specalign.data.prompts import digest_conversations, stream_conversations
from specalign.data.recipe import PROMPTS
from specalign.data.settings import DatasetSpec
from specalign.data.splits import TEST, TRAIN, VALIDATION

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
import tiny

_NUM_HELD_OUT = 32  # examples, divided between the validation and test splits
_NUM_SPECIAL_TOKENS = 3  # the first ids of the tiny tokenizer
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class TrainingCost:
    """Holds the measurements of one training process."""

    peak_private_bytes: int  # resident memory, without the pages that are mapped from files
    seconds_to_first_step: float  # from the start of the process until step 1 is saved


def synthetic_examples(count: int, length: int) -> Iterator[Example]:
    """Yields examples of random tokens, of which the first quarter is the prompt."""
    generator = np.random.default_rng(0)
    prompt_length = length // 4
    loss_mask = [0] * prompt_length + [1] * (length - prompt_length)

    for index in range(count):
        split = TRAIN
        if index < _NUM_HELD_OUT:
            split = TEST if index % 2 else VALIDATION

        yield Example(
            row_id=index,
            split=split,
            category="",
            input_ids=generator.integers(_NUM_SPECIAL_TOKENS, tiny.NUM_TOKENS, length).tolist(),
            loss_mask=loss_mask,
            finish_reason="length",
            prompt_key=str(index),
        )


def make_run(run_dir: Path, model: Path, num_examples: int, length: int) -> None:
    """Generates a real corpus of three examples, and then replaces its prompts and examples with synthetic ones."""
    run_dir.mkdir()
    prompts_file = tiny.write_prompts(run_dir / "data.jsonl", 3)
    tiny.command(
        "stage=generate",
        "generate.max_new_tokens=1",
        f"run_dir={run_dir}",
        f"target.model={model}",
        f"data.path={prompts_file}",
        "corpus.feature_cache_gb=0",
    )
    corpus_folder = run_dir / "corpus"
    manifest = read_corpus_manifest(corpus_folder)

    # Training checks the prompts for changes, so the corpus's recipe needs the digest of the new ones.
    tiny.write_prompts(prompts_file, num_examples, prefix="x" * (length // 4))
    prompts_digest = digest_conversations(stream_conversations(DatasetSpec.of(str(prompts_file))))
    recipe = manifest.recipe | {PROMPTS: prompts_digest}

    origin = CorpusOrigin(target=manifest.target, recipe=recipe, settings=manifest.settings)
    write_corpus(corpus_folder, synthetic_examples(num_examples, length), origin)


def measure_training(run_dir: Path) -> TrainingCost:
    """Trains in a child process that saves every step, and polls its memory and its checkpoints."""
    overrides = [f"run_dir={run_dir}", "stage=eagle", "train.max_steps=40", "train.save_minutes=1e-9", "tracker=none"]
    log_file = run_dir / "log"
    peak_private_bytes = 0
    seconds_to_first_step = None

    start_time = time.perf_counter()
    with log_file.open("w") as log:
        process = psutil.Popen([sys.executable, "-m", "specalign", *overrides], stderr=log, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            memory = process.memory_info()
            peak_private_bytes = max(peak_private_bytes, memory.rss - memory.shared)
            if seconds_to_first_step is None and any(run_dir.glob("checkpoints/eagle/step-*")):
                seconds_to_first_step = time.perf_counter() - start_time
            time.sleep(_POLL_SECONDS)

    if process.returncode or seconds_to_first_step is None:
        sys.exit(log_file.read_text())
    return TrainingCost(peak_private_bytes, seconds_to_first_step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=float, nargs="+", default=[1e7, 1e8], help="the size of each corpus")
    parser.add_argument("--row-length", type=int, default=256, help="tokens in an example")
    args = parser.parse_args()

    print("| corpus tokens | peak private memory (MB) | seconds to the first step |")
    print("|--:|--:|--:|")
    for num_tokens in args.tokens:
        with tempfile.TemporaryDirectory() as folder:
            model = tiny.make_model(Path(folder) / "model", max_position_embeddings=args.row_length)
            run_dir = Path(folder) / "run"
            make_run(run_dir, model, num_examples=int(num_tokens) // args.row_length, length=args.row_length)
            cost = measure_training(run_dir)
        print(f"| {num_tokens:,.0f} | {cost.peak_private_bytes / 1e6:.0f} | {cost.seconds_to_first_step:.1f} |")


if __name__ == "__main__":
    main()
