"""Runs the reference comparison of docs/comparison.md. It reuses finished work, so it can be stopped and run again."""

import argparse
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property, partial
from multiprocessing import get_context
from pathlib import Path

import commands
import measuring
import recipes
import tables

from specalign.data.corpus import Corpus
from specalign.data.splits import TEST, VALIDATION
from specalign.decoding.shapes import DraftShape
from specalign.evaluation.results import Result
from specalign.utils.files import read_json, write_json
from specalign.utils.serialization import from_json

PARTS = ("screen", "train", "acceptance", "calibration", "compression", "speed", "adapt", "align")


class Comparison:
    """Runs the comparison. Each of `PARTS` is a method, which does that part's work and prints its tables."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.run_dir = options.folder / "run"
        self.screen_run_dir = options.folder / "screen"

    @cached_property
    def corpus(self) -> Corpus:
        return self._generate(self.run_dir, "prompts.jsonl", recipes.GENERAL_CORPUS)

    def screen(self) -> None:
        """Trains EAGLE briefly with one setting changed at a time."""
        chosen = {name: recipes.SCREEN_RECIPES[name] for name in self.options.recipes}
        commands.train_recipes(self.screen_run_dir, self.corpus.folder, chosen, self.options.jobs)
        tables.print_training(self.screen_run_dir, self.corpus, list(chosen))

    def train(self) -> None:
        """Trains one drafter of each method."""
        chosen = {name: recipes.METHOD_RECIPES[name] for name in self.options.methods}
        commands.train_recipes(self.run_dir, self.corpus.folder, chosen, self.options.jobs)
        tables.print_training(self.run_dir, self.corpus, list(chosen))
        tables.plot_training(self.run_dir, self.corpus, self.options.folder / "comparison.svg")

    def acceptance(self) -> None:
        """Measures accepted length on every evaluation prompt, at each temperature."""
        tables.print_acceptance(self._cached("acceptance", self._measure_acceptance))

    def calibration(self) -> None:
        """Measures DSpark's calibration on the corpus's test split. It was fitted on the validation split."""
        sets = {TEST: [example.prompt_ids for example in self.corpus.examples(TEST)]}
        drafters = {"dspark": measuring.best_checkpoints(self.run_dir)["dspark"]}
        measure = partial(measuring.measure_acceptance, self.run_dir, sets, temperature=0.0, drafters=drafters)
        tables.print_acceptance(self._cached("calibration", measure))

    def compression(self) -> None:
        """Measures what `draft.compress` costs each drafter, on the corpus's test split."""
        sets = {TEST: [example.prompt_ids for example in self.corpus.examples(TEST)]}
        tables.print_acceptance(self._cached("compression", partial(measuring.measure_compression, self.run_dir, sets)))

    def speed(self) -> None:
        """Times each drafter at its fastest shape, on a few prompts of each set."""
        sets = self._prompt_sets(self.run_dir, limit=recipes.NUM_TIMED_PROMPTS)
        results = self._cached("speed", partial(measuring.measure_speed, self.run_dir, sets, self.options.temperatures))
        tables.print_speed([result for result in results if result.dataset != VALIDATION])

    def adapt(self) -> None:
        """Continues the general EAGLE drafter on GSM8K, and compares the two there."""
        run_dir = self.options.folder / "adapted"
        general = measuring.best_checkpoints(self.run_dir)["eagle"]
        corpus = self._generate(run_dir, "gsm8k_train.jsonl", recipes.DOMAIN_CORPUS)
        recipe = [*recipes.ADAPT_RECIPE, f"train.warm_start={general.folder}"]
        commands.train_recipes(run_dir, corpus.folder, {"adapted": recipe}, num_workers=1)
        tables.print_training(run_dir, corpus, ["adapted"])

        drafters = {"general": general} | measuring.best_checkpoints(run_dir)
        sets = {"GSM8K": self._prompt_sets(run_dir)["GSM8K"]}
        measure = partial(measuring.measure_acceptance, run_dir, sets, temperature=0.0, drafters=drafters)
        results = self._cached("adapt", measure)
        tables.print_acceptance(results)

        before, after = results
        tables.print_gain(before, after)

    def align(self) -> None:
        """Distils a draft model for the large target, and times it against its untrained form."""
        run_dir = self.options.folder / "large"
        corpus = self._generate(run_dir, "prompts.jsonl", recipes.LARGE_CORPUS)
        commands.run_command(run_dir, "distill", recipes.ALIGN_RECIPE)
        tables.print_training(run_dir, corpus, ["distill"])

        sets = self._prompt_sets(run_dir, limit=recipes.NUM_ALIGN_PROMPTS)
        chain = DraftShape.chain(recipes.ALIGN_CHAIN_LENGTH)
        measure = partial(measuring.measure_against_untrained, run_dir, sets, chain)
        tables.print_speed(self._cached("align", measure), baseline="step 0")

    def _measure_acceptance(self) -> list[Result]:
        """Replays each trained drafter at each temperature. After `screen`, greedy has our recipe and the paper's."""
        trained = measuring.best_checkpoints(self.run_dir)
        screened = measuring.best_checkpoints(self.screen_run_dir)
        greedy_drafters = dict(trained)
        if "ours" in screened and (paper_names := recipes.PAPER_RECIPES.keys() & screened):
            best_of_paper = max(paper_names, key=lambda name: screened[name].manifest.selection_key)
            greedy_drafters |= {name: screened[name] for name in ("ours", best_of_paper)}
        replay = partial(measuring.measure_acceptance, self.run_dir, self._prompt_sets(self.run_dir))

        # Nothing is timed, so the temperatures share the cores.
        temperatures = self.options.temperatures
        num_threads = max(1, (os.cpu_count() or 1) // len(temperatures))
        with ProcessPoolExecutor(
            len(temperatures), get_context("spawn"), measuring.set_num_threads, (num_threads,)
        ) as pool:
            futures = [pool.submit(replay, value, trained if value else greedy_drafters) for value in temperatures]
            return [result for future in futures for result in future.result()]

    def _generate(self, run_dir: Path, file_name: str, recipe: list[str]) -> Corpus:
        """Generates the run's corpus from a file of training prompts, unless it already exists."""
        commands.run_command(run_dir, "corpus", [*recipe, f"data.path={self.options.data / 'train' / file_name}"])
        return Corpus(run_dir / "corpus")

    def _prompt_sets(self, run_dir: Path, limit: int | None = None) -> measuring.PromptSets:
        """Reads the prompts of every evaluation set. `limit` replaces each set's own number of prompts."""
        sets = {}
        for name, eval_set in recipes.EVAL_SETS.items():
            path = self.options.data / "eval" / eval_set.file_name
            sets[name] = measuring.read_unseen_prompts(run_dir, path, count=limit or eval_set.num_prompts)
        return sets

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
    methods = list(recipes.METHOD_RECIPES)
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods, help="those that `train` trains")
    parser.add_argument("--temperatures", nargs="+", type=float, default=[0.0, 1.0])
    parser.add_argument("--jobs", type=int, default=2, help="trainings at once, each on one core")
    parser.add_argument(
        "--recipes",
        nargs="+",
        choices=recipes.SCREEN_RECIPES,
        default=list(recipes.SCREEN_RECIPES),
        help="the recipes that `screen` trains",
    )
    options = parser.parse_args()

    comparison = Comparison(options)
    for part in options.parts:
        getattr(comparison, part)()


if __name__ == "__main__":
    main()
