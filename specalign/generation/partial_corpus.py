"""Keeps an unfinished corpus in a hidden folder beside the place of the finished one, so that generation can resume.

.corpus.partial/
    plan.json   the choices of the command that began it
    answers/    the journal, with a line for each finished answer
    corpus/     the cached hidden states; the examples join them at the end, and this folder becomes the corpus
.corpus.prompts/  the tokenised prompts, if there are many
.corpus.synthetic/  the prompts that the target has written for itself so far
"""

import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from specalign.data.corpus import HIDDEN_STATES_FOLDER, Corpus
from specalign.data.journal import Journal
from specalign.data.manifest import CORPUS_VERSION
from specalign.data.recipe import EXTENDS, Recipe, migrate_recipe
from specalign.utils.files import read_versioned, write_json
from specalign.utils.serialization import from_json


@dataclass(frozen=True)
class GenerationPlan:
    """Holds the contents of plan.json. A command that resumes generation follows it, whatever its config says."""

    recipe: Recipe
    taps: list[int]  # the aux layer ids whose hidden states are cached, under the key that the file has for them
    cache_bytes: float  # the disk that those hidden states may take
    allows_text: bool = False  # whether any command so far would have accepted a server's text in place of token ids


class PartialCorpus:
    """Reads and writes the folder of one unfinished corpus."""

    def __init__(self, corpus_folder: Path) -> None:
        resolved = corpus_folder.resolve()
        self.folder = resolved.with_name(f".{resolved.name}.partial")
        self.prompts_folder = resolved.with_name(f".{resolved.name}.prompts")
        self.synthetic_folder = resolved.with_name(f".{resolved.name}.synthetic")
        self._corpus_folder = corpus_folder
        self.staging_folder = self.folder / "corpus"
        self.hidden_states_folder = self.staging_folder / HIDDEN_STATES_FOLDER
        self.journal = Journal(self.folder / "answers")
        self._plan_file = self.folder / "plan.json"

    def exists(self) -> bool:
        return self._plan_file.exists() and self.staging_folder.exists()

    def is_merged(self) -> bool:
        """Returns whether these answers have extended the corpus already, in a command that was killed just after."""
        extended = self.read_plan().recipe.get(EXTENDS)
        if not (extended and Corpus.exists(self._corpus_folder)):
            return False
        return extended in Corpus(self._corpus_folder).manifest.own_ids[:-1]

    def read_plan(self) -> GenerationPlan:
        stored = read_versioned(self._plan_file, CORPUS_VERSION)
        plan = from_json(GenerationPlan, stored, self._plan_file)
        return replace(plan, recipe=migrate_recipe(plan.recipe))

    def write_plan(self, plan: GenerationPlan) -> None:
        write_json(self._plan_file, asdict(plan) | {"format_version": CORPUS_VERSION})

    def reset(self) -> None:
        """Discards any earlier answers, and makes the empty folders."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.staging_folder.mkdir(parents=True)

    def remove(self) -> None:
        shutil.rmtree(self.prompts_folder, ignore_errors=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def remove_if_finished(self) -> None:
        """Removes what is left if a command was killed just after it had moved the finished corpus out."""
        if self._plan_file.exists() and (not self.staging_folder.exists() or self.is_merged()):
            self.remove()
