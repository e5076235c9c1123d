"""The reference comparison of docs/comparison.md. It reuses finished work, so it can be stopped and run again."""

import argparse
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property, partial
from multiprocessing import get_context
from pathlib import Path

import jobs
import measuring
import recipes
import tables
from measuring import Results
from recipes import NUM_NEW_TOKENS as LENGTH

from specalign.data.corpus import Corpus
from specalign.data.splits import TEST, VALIDATION
from specalign.decoding.shapes import DraftShape
from specalign.utils.files import read_json, write_json

PARTS = ("screen", "train", "acceptance", "calibration", "speed", "adapt", "align")


class Comparison:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.run = options, options.folder / "run"

    @cached_property
    def corpus(self) -> Corpus:
        return self._generate(self.run, "prompts.jsonl", recipes.CORPUS)

    def screen(self) -> None:
        run, chosen = self.options.folder / "screen", {name: recipes.SCREEN[name] for name in self.options.recipes}
        jobs.train(run, self.corpus.folder, chosen, self.options.jobs)
        tables.training(run, self.corpus, list(chosen))

    def train(self) -> None:
        jobs.train(self.run, self.corpus.folder, recipes.TRAINED, self.options.jobs)
        tables.training(self.run, self.corpus, list(recipes.TRAINED))
        tables.plot(self.run, self.corpus, self.options.folder / "comparison.svg")

    def acceptance(self) -> None:
        def measure() -> Results:
            drafters, sets = measuring.best_checkpoints(self.run), self._sets(self.run)
            screened = measuring.best_checkpoints(self.options.folder / "screen")
            paper = max(recipes.TUNED.keys() & screened, key=lambda name: screened[name].manifest.selection_key)
            candidates = drafters | {name: screened[name] for name in ("ours", paper)}, drafters
            replay = partial(measuring.acceptance, self.run, sets, LENGTH)
            # Nothing is timed, so the two temperatures share the cores.
            threads = measuring.use_threads, (max(1, os.cpu_count() // 2),)
            with ProcessPoolExecutor(2, get_context("spawn"), *threads) as pool:
                return [result for part in pool.map(replay, (0.0, 1.0), candidates) for result in part]

        tables.acceptance(self._kept("acceptance", measure))

    def calibration(self) -> None:
        """On the corpus's test rows; the fit saw only its validation rows."""
        sets = {TEST: [row.prompt_ids for row in self.corpus.examples(TEST)]}
        drafters = {"dspark": measuring.best_checkpoints(self.run)["dspark"]}
        measure = partial(measuring.acceptance, self.run, sets, LENGTH, 0.0, drafters)
        tables.acceptance(self._kept("calibration", measure))

    def speed(self) -> None:
        sets = self._sets(self.run, recipes.TIMED_PROMPTS)
        measure = partial(measuring.speed, self.run, recipes.SHAPES, sets, LENGTH, recipes.SELECTION_ROWS)
        tables.speed([result for result in self._kept("speed", measure) if result["dataset"] != VALIDATION])

    def adapt(self) -> None:
        run, general = self.options.folder / "adapted", measuring.best_checkpoints(self.run)["eagle"]
        corpus = self._generate(run, "gsm8k_train.jsonl", recipes.DOMAIN_CORPUS)
        jobs.train(run, corpus.folder, {"adapted": [*recipes.ADAPTED, f"train.warm_start={general.folder}"]}, 1)
        tables.training(run, corpus, ["adapted"])
        drafters, sets = {"general": general} | measuring.best_checkpoints(run), {"GSM8K": self._sets(run)["GSM8K"]}
        results = self._kept("adapt", partial(measuring.acceptance, run, sets, LENGTH, 0.0, drafters))
        tables.acceptance(results)
        tables.gain(*results)

    def align(self) -> None:
        run, shape = self.options.folder / "large", DraftShape.chain(recipes.ALIGNED_CHAIN)
        corpus = self._generate(run, "prompts.jsonl", recipes.LARGE_CORPUS)
        jobs.command(run, "distill", recipes.ALIGNED)
        tables.training(run, corpus, ["distill"])
        measure = partial(measuring.against_untrained, run, self._sets(run, recipes.ALIGNED_PROMPTS), LENGTH, shape)
        tables.speed(self._kept("align", measure), "step 0")

    def _generate(self, run: Path, file: str, recipe: list[str]) -> Corpus:
        jobs.command(run, "corpus", [*recipe, f"data.path={self.options.data / 'train' / file}"])
        return Corpus(run / "corpus")

    def _sets(self, run: Path, limit: int | None = None) -> dict[str, list[list[int]]]:
        return {
            name: measuring.prompts_of(run, self.options.data / "eval" / file, limit or count)
            for name, (file, count) in recipes.SETS.items()
        }

    def _kept(self, part: str, measure: Callable[[], Results]) -> Results:
        if not (file := self.options.folder / f"{part}.json").exists():
            write_json(file, {"results": measure()})
        return read_json(file)["results"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train/ and eval/, as docs/comparison.md lists them")
    parser.add_argument("folder", type=Path, help="for the runs, the results and the plot; it needs 25 GB")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--jobs", type=int, default=2, help="trainings at once, each on one core")
    parser.add_argument("--recipes", nargs="+", choices=recipes.SCREEN, default=list(recipes.SCREEN), help="to screen")
    options = parser.parse_args()
    comparison = Comparison(options)
    for part in options.parts:
        getattr(comparison, part)()


if __name__ == "__main__":
    main()
