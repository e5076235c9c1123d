"""Training's peak private memory and the time to its first step, as the corpus grows. Linux only.

A tiny random model trains EAGLE on synthetic rows, through the real command line.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from specalign.data.corpus import write_corpus
from specalign.data.example import Example
from specalign.data.manifest import CorpusOrigin, read_corpus_manifest
from specalign.data.prompts import digest_conversations, stream_conversations
from specalign.data.recipe import PROMPTS
from specalign.data.settings import DatasetSpec

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
import tiny


def synthetic_rows(count: int, length: int) -> Iterator[Example]:
    generator, mask = np.random.default_rng(0), [0] * (length // 4) + [1] * (length - length // 4)
    for index in range(count):
        split = ("validation", "test")[index % 2] if index < 32 else "train"
        yield Example(
            index, split, "", generator.integers(3, tiny.NUM_TOKENS, length).tolist(), mask, "length", str(index)
        )


def make_run(folder: Path, model: Path, num_rows: int, length: int) -> None:
    """A real corpus of a few rows, whose rows and prompts are then replaced by many."""
    folder.mkdir()
    data, corpus = tiny.write_prompts(folder / "data.jsonl", 3), folder / "corpus"
    settings = [f"run_dir={folder}", f"target.model={model}", f"data.path={data}", "corpus.feature_cache_gb=0"]
    tiny.command("stage=generate", "generate.max_new_tokens=1", *settings)
    manifest = read_corpus_manifest(corpus)
    tiny.write_prompts(data, num_rows, prefix="x" * (length // 4))
    recipe = manifest.recipe | {PROMPTS: digest_conversations(stream_conversations(DatasetSpec.of(str(data))))}
    origin = CorpusOrigin(target=manifest.target, recipe=recipe, settings=manifest.settings)
    write_corpus(corpus, synthetic_rows(num_rows, length), origin)


def measure(folder: Path) -> tuple[float, float]:
    """Peak anonymous memory in bytes, sampled every 20 ms, and the seconds until step 1 is saved."""
    settings = [f"run_dir={folder}", "stage=eagle", "train.max_steps=40", "train.save_minutes=1e-9", "tracker=none"]
    started, first_step, peak = time.perf_counter(), None, 0
    with (folder / "log").open("w") as log:
        process = psutil.Popen([sys.executable, "-m", "specalign", *settings], stderr=log, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            if first_step is None and any(folder.glob("checkpoints/eagle/step-*")):
                first_step = time.perf_counter() - started
            time.sleep(0.02)
    if process.returncode or first_step is None:
        sys.exit((folder / "log").read_text())
    return peak, first_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=float, nargs="+", default=[1e7, 1e8])
    parser.add_argument("--row-length", type=int, default=256)
    args = parser.parse_args()
    print("| corpus tokens | peak private memory (MB) | seconds to the first step |\n|--:|--:|--:|")
    for tokens in args.tokens:
        with tempfile.TemporaryDirectory() as scratch:
            model = tiny.make_model(Path(scratch) / "model", max_position_embeddings=args.row_length)
            make_run(Path(scratch) / "run", model, int(tokens) // args.row_length, args.row_length)
            peak, seconds = measure(Path(scratch) / "run")
        print(f"| {tokens:,.0f} | {peak / 1e6:.0f} | {seconds:.1f} |")


if __name__ == "__main__":
    main()
