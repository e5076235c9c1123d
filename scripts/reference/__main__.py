"""The reference comparison of docs/comparison.md. It reuses finished work, so it can be stopped and run again."""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import jobs
import measuring
import recipes
import tables

from specalign.data.corpus import Corpus
from specalign.data.splits import VALIDATION
from specalign.evaluation.results import merit
from specalign.files import read_json, write_json

PARTS = ("screen", "train", "acceptance", "speed", "adapt")


class Comparison:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.run = options, options.folder / "run"
        data = [f"target.model={recipes.TARGET}", f"data.path={options.data / 'train' / 'prompts.jsonl'}"]
        jobs.command(self.run, "corpus", [*recipes.CORPUS, *data])
        self.corpus = Corpus(self.run / "corpus")

    def screen(self) -> None:
        run = self.options.folder / "screen"
        jobs.train(run, self.corpus.folder, recipes.SCREEN, self.options.jobs)
        tables.training(run, self.corpus, list(recipes.SCREEN))

    def train(self) -> None:
        jobs.train(self.run, self.corpus.folder, recipes.TRAINED, self.options.jobs)
        tables.training(self.run, self.corpus, list(recipes.TRAINED))
        tables.plot(self.run, self.corpus, self.options.folder / "comparison.svg")

    def acceptance(self) -> None:
        if not (file := self.options.folder / "acceptance.json").exists():
            drafters, sets = measuring.best_checkpoints(self.run), self._sets(is_timed=False)
            screened = measuring.best_checkpoints(self.options.folder / "screen")
            paper = max(recipes.TUNED, key=lambda name: merit(screened[name].manifest))
            entrants = drafters | {name: screened[name] for name in ("ours", paper)}, drafters
            measure = partial(measuring.acceptance, self.run, sets, recipes.NUM_NEW_TOKENS)
            # Nothing is timed, so the two temperatures share the cores.
            threads = measuring.use_threads, (max(1, os.cpu_count() // 2),)
            with ProcessPoolExecutor(2, get_context("spawn"), *threads) as pool:
                write_json(
                    file, {"results": [result for part in pool.map(measure, (0.0, 1.0), entrants) for result in part]}
                )
        tables.acceptance(read_json(file)["results"])

    def speed(self) -> None:
        if not (file := self.options.folder / "speed.json").exists():
            sets, length = self._sets(is_timed=True), recipes.NUM_NEW_TOKENS
            write_json(
                file, {"results": measuring.speed(self.run, recipes.SHAPES, sets, length, recipes.SELECTION_ROWS)}
            )
        tables.speed([result for result in read_json(file)["results"] if result["dataset"] != VALIDATION])

    def adapt(self) -> None:
        run, general = self.options.folder / "adapted", measuring.best_checkpoints(self.run)["eagle"]
        data = [f"target.model={recipes.TARGET}", f"data.path={self.options.data / 'train' / 'gsm8k_train.jsonl'}"]
        jobs.command(run, "corpus", [*recipes.DOMAIN_CORPUS, *data])
        jobs.train(run, run / "corpus", {"adapted": [*recipes.ADAPTED, f"train.warm_start={general.folder}"]}, 1)
        tables.training(run, Corpus(run / "corpus"), ["adapted"])
        drafters, sets = {"general": general} | measuring.best_checkpoints(run), self._sets(is_timed=False)
        results = measuring.acceptance(run, {"GSM8K": sets["GSM8K"]}, recipes.NUM_NEW_TOKENS, 0.0, drafters)
        tables.acceptance(results)
        tables.gain(*results)

    def _sets(self, is_timed: bool) -> dict[str, list[list[int]]]:
        return {
            name: measuring.prompts_of(self.run, self.options.data / "eval" / file, counts[is_timed])
            for name, (file, *counts) in recipes.SETS.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train/ and eval/, as docs/comparison.md lists them")
    parser.add_argument("folder", type=Path, help="for the runs, the results and the plot; it needs 25 GB")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--jobs", type=int, default=2, help="trainings at once, each on one core")
    options = parser.parse_args()
    comparison = Comparison(options)
    for part in options.parts:
        getattr(comparison, part)()


if __name__ == "__main__":
    main()
