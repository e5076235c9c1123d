"""Runs the reference comparison of docs/comparison.md. It reuses finished work, so it can be stopped and run again."""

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

from specalign.data.corpus import Corpus
from specalign.data.splits import TEST, VALIDATION
from specalign.decoding.shapes import DraftShape
from specalign.evaluation.results import Result
from specalign.utils.files import read_json, write_json
from specalign.utils.serialization import from_json

PARTS = ("screen", "train", "acceptance", "calibration", "speed", "adapt", "align")


class Comparison:
    """Has one method for each of `PARTS`, which does that part's work and prints its tables."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.run = options.folder / "run"
        self.screen_run = options.folder / "screen"

    @cached_property
    def corpus(self) -> Corpus:
        return self._generate(self.run, "prompts.jsonl", recipes.CORPUS)

    def screen(self) -> None:
        """Trains EAGLE briefly with one setting changed at a time."""
        chosen = {name: recipes.SCREEN[name] for name in self.options.recipes}
        jobs.train(self.screen_run, self.corpus.folder, chosen, self.options.jobs)
        tables.training(self.screen_run, self.corpus, list(chosen))

    def train(self) -> None:
        """Trains one drafter of each method."""
        jobs.train(self.run, self.corpus.folder, recipes.TRAINED, self.options.jobs)
        tables.training(self.run, self.corpus, list(recipes.TRAINED))
        tables.plot(self.run, self.corpus, self.options.folder / "comparison.svg")

    def acceptance(self) -> None:
        """Measures accepted length on every evaluation prompt, at temperatures 0 and 1."""
        tables.acceptance(self._cached("acceptance", self._measure_acceptance))

    def calibration(self) -> None:
        """Measures DSpark's calibration on the corpus's test split. Its fit saw only the validation split."""
        sets = {TEST: [example.prompt_ids for example in self.corpus.examples(TEST)]}
        drafters = {"dspark": measuring.best_checkpoints(self.run)["dspark"]}
        measure = partial(measuring.acceptance, self.run, sets, temperature=0.0, drafters=drafters)
        tables.acceptance(self._cached("calibration", measure))

    def speed(self) -> None:
        """Times each drafter at its fastest shape, on a few prompts of each set."""
        sets = self._prompt_sets(self.run, limit=recipes.TIMED_PROMPTS)
        results = self._cached("speed", partial(measuring.speed, self.run, sets))
        tables.speed([result for result in results if result.dataset != VALIDATION])

    def adapt(self) -> None:
        """Continues the general EAGLE drafter on GSM8K, and compares the two there."""
        run = self.options.folder / "adapted"
        general = measuring.best_checkpoints(self.run)["eagle"]
        corpus = self._generate(run, "gsm8k_train.jsonl", recipes.DOMAIN_CORPUS)
        recipe = [*recipes.ADAPTED, f"train.warm_start={general.folder}"]
        jobs.train(run, corpus.folder, {"adapted": recipe}, num_jobs=1)
        tables.training(run, corpus, ["adapted"])

        drafters = {"general": general} | measuring.best_checkpoints(run)
        sets = {"GSM8K": self._prompt_sets(run)["GSM8K"]}
        results = self._cached("adapt", partial(measuring.acceptance, run, sets, temperature=0.0, drafters=drafters))
        tables.acceptance(results)
        before, after = results
        tables.gain(before, after)

    def align(self) -> None:
        """Distils a draft model for the large target, and times it against its untrained form."""
        run = self.options.folder / "large"
        corpus = self._generate(run, "prompts.jsonl", recipes.LARGE_CORPUS)
        jobs.command(run, "distill", recipes.ALIGNED)
        tables.training(run, corpus, ["distill"])

        sets = self._prompt_sets(run, limit=recipes.ALIGNED_PROMPTS)
        measure = partial(measuring.against_untrained, run, sets, DraftShape.chain(recipes.ALIGNED_CHAIN))
        tables.speed(self._cached("align", measure), baseline="step 0")

    def _measure_acceptance(self) -> list[Result]:
        trained = measuring.best_checkpoints(self.run)
        screened = measuring.best_checkpoints(self.screen_run)
        best_of_paper = max(recipes.TUNED.keys() & screened, key=lambda name: screened[name].manifest.selection_key)
        greedy_drafters = trained | {name: screened[name] for name in ("ours", best_of_paper)}
        replay = partial(measuring.acceptance, self.run, self._prompt_sets(self.run))

        # Nothing is timed, so the two temperatures share the cores.
        num_threads = max(1, os.cpu_count() // 2)
        context = get_context("spawn")
        with ProcessPoolExecutor(2, context, initializer=measuring.use_threads, initargs=(num_threads,)) as pool:
            greedy = pool.submit(replay, temperature=0.0, drafters=greedy_drafters)
            sampled = pool.submit(replay, temperature=1.0, drafters=trained)
            return greedy.result() + sampled.result()

    def _generate(self, run: Path, file: str, recipe: list[str]) -> Corpus:
        jobs.command(run, "corpus", [*recipe, f"data.path={self.options.data / 'train' / file}"])
        return Corpus(run / "corpus")

    def _prompt_sets(self, run: Path, limit: int | None = None) -> measuring.PromptSets:
        return {
            name: measuring.prompts_of(run, self.options.data / "eval" / file, limit or count)
            for name, (file, count) in recipes.SETS.items()
        }

    def _cached(self, part: str, measure: Callable[[], list[Result]]) -> list[Result]:
        """Returns a part's stored results, and measures them first if there are none."""
        file = self.options.folder / f"{part}.json"
        if not file.exists():
            write_json(file, {"results": [result.to_json() for result in measure()]})
        return [from_json(Result, result, file) for result in read_json(file)["results"]]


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
