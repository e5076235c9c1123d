"""Has the target write prompts for itself, in rounds that are stored so that a command can resume."""

import json
import logging
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from tqdm import tqdm

from specalign.data import recipe as inputs
from specalign.data.corpus import Corpus
from specalign.data.near_duplicates import NearDuplicateFilter
from specalign.data.prompts import Prompt
from specalign.data.splits import MIN_GROUPS, TEST, TRAIN, VALIDATION
from specalign.data.user_turn import OpenUserTurn
from specalign.decoding.request import Request
from specalign.decoding.sampling import SamplingParams
from specalign.generation.partial_corpus import PartialCorpus
from specalign.generation.sampling_prompts import complete
from specalign.utils.digests import derive_seed, digest
from specalign.utils.errors import UserError
from specalign.utils.files import read_versioned, write_json, write_text
from specalign.utils.serialization import from_json
from specalign.workspace.recipes import corpus_recipe
from specalign.workspace.run import Run

log = logging.getLogger(__name__)

MAX_PROMPT_TOKENS = 96
SYNTHETIC_COST = 1.4  # the time of a row whose prompt the target writes too, over that of another; an estimate
CATEGORY = "model-written"

_FORMAT_VERSION = 1  # of a round's file
_SAMPLING = SamplingParams(temperature=1.0, top_p=0.98)

_MIN_ROUND_SIZE = 32
_MAX_ROUND_SIZE = 4096
_SPARE_FACTOR = 1.05  # a round asks for this many times the prompts that it should take, for the duplicates
_MIN_NEW_SHARE = 0.05  # the target has run out of prompts if fewer of a round's are new

_MAX_EXAMPLES = 1000  # of the user's prompts
_EXAMPLES_PER_REQUEST = 2
_MAX_EXAMPLE_CHARACTERS = 300


class NoNewPrompts(UserError):
    """The target only repeats the prompts that there are already."""


@dataclass(frozen=True)
class _Round:
    """Holds the contents of one round's file."""

    num_sampled: int
    texts: list[str]  # those that were no near-duplicates


class PromptWriter:
    """Writes the prompts that `data.synthetic_rows` asks for beyond those of `base`. Every rank must take part.

    The user's training prompts in `base` steer it, or the `unanswered` ones where they are too few for a corpus.
    """

    def __init__(self, run: Run, base: Corpus | None, unanswered: Sequence[Prompt]) -> None:
        self._run = run
        self._base = base
        self._unanswered = unanswered
        self._turn = OpenUserTurn(run.encoder, run.source.name)

        identity = corpus_recipe(run) | {inputs.SYNTHETIC_ROWS: None, "seed": run.config.seed}
        self._key = digest([identity, base.id if base else None, [prompt.key for prompt in unanswered]])
        self._folder = PartialCorpus(run.corpus_folder).synthetic_folder / self._key

    def write(self, count: int, layer_ids: Sequence[int]) -> Path:
        """Returns a JSON Lines file of `count` prompts, or of fewer if the target runs out of new ones."""
        on_main = self._run.process_group.on_main
        rounds = on_main(self._stored_rounds)
        texts = [text for stored in rounds for text in stored.texts]
        examples = on_main(self._examples)

        is_main = self._run.process_group.is_main
        progress = tqdm(desc="write prompts", total=count, initial=min(count, len(texts)), disable=not is_main)
        with progress:
            while len(texts) < count and _new_share(rounds) >= _MIN_NEW_SHARE:
                size = math.ceil(_SPARE_FACTOR * (count - len(texts)) / _new_share(rounds))
                requests = self._requests(len(rounds), min(max(size, _MIN_ROUND_SIZE), _MAX_ROUND_SIZE), examples)
                written = complete(self._run, requests, layer_ids)

                rounds.append(on_main(partial(self._store_round, len(rounds), written)))
                progress.update(min(len(rounds[-1].texts), count - len(texts)))
                texts += rounds[-1].texts

        self._report(rounds, len(texts), count)
        return on_main(lambda: self._write_file(texts[:count]))

    def _requests(self, round_index: int, count: int, examples: list[str]) -> list[Request]:
        requests = []
        for index in range(count):
            seed = derive_seed(self._key, round_index, index)
            shown = random.Random(seed).sample(examples, min(len(examples), _EXAMPLES_PER_REQUEST))
            prompt = self._turn.prompt_ids(self._run.config.data.describe, shown)
            if len(prompt) + MAX_PROMPT_TOKENS > self._run.context_length:
                prompt = self._turn.prompt_ids(self._run.config.data.describe, examples=())
            requests.append(Request(prompt, self._max_tokens(prompt), _SAMPLING, self._turn.stop_ids, seed))
        return requests

    def _max_tokens(self, prompt: list[int]) -> int:
        """Leaves half of the remaining context for the answer."""
        return max(1, min(MAX_PROMPT_TOKENS, (self._run.context_length - len(prompt)) // 2))

    def _examples(self) -> list[str]:
        """Returns some of the user's prompts. None is held out, since the target's would then resemble the judge's."""
        prompts = [prompt.token_ids for prompt in self._unanswered]
        if self._base and not self._base.manifest.has_bundled_prompts:
            train = self._base.examples(TRAIN)
            given = train.where(~self._base.is_synthetic(train.row_ids()))
            prompts = [example.prompt_ids for example in given[:: math.ceil(len(given) / _MAX_EXAMPLES) or 1]]
        return [" ".join(self._turn.last_user_text(prompt).split())[:_MAX_EXAMPLE_CHARACTERS] for prompt in prompts]

    @cached_property
    def _filter(self) -> NearDuplicateFilter:
        """Knows every prompt of the run, and those of the rounds that an earlier command stored."""
        known = NearDuplicateFilter()
        for prompt in self._existing_prompts():
            known.add(self._turn.last_user_text(prompt))
        for stored in self._stored_rounds():
            for text in stored.texts:
                known.add(text)
        return known

    def _existing_prompts(self) -> Iterator[list[int]]:
        yield from (prompt.token_ids for prompt in [*self._unanswered, *self._run.eval_prompts])
        for split in (TRAIN, VALIDATION, TEST) if self._base else ():
            assert self._base is not None
            yield from (example.prompt_ids for example in self._base.examples(split))

    def _stored_rounds(self) -> list[_Round]:
        rounds: list[_Round] = []
        while (path := self._round_file(len(rounds))).exists():
            rounds.append(from_json(_Round, read_versioned(path, _FORMAT_VERSION), path))
        return rounds

    def _store_round(self, index: int, written: list[list[int]]) -> _Round:
        texts = [text for text in map(self._turn.written_text, written) if self._filter.add_if_new(text)]
        stored = _Round(num_sampled=len(written), texts=texts)
        write_json(self._round_file(index), {"format_version": _FORMAT_VERSION} | vars(stored))
        return stored

    def _round_file(self, index: int) -> Path:
        return self._folder / f"round-{index}.json"

    def _write_file(self, texts: list[str]) -> Path:
        path = self._folder / "prompts.jsonl"
        rows = ({"messages": [{"role": "user", "content": text}], "category": CATEGORY} for text in texts)
        write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
        return path

    def _report(self, rounds: list[_Round], num_written: int, num_wanted: int) -> None:
        num_dropped = sum(stored.num_sampled - len(stored.texts) for stored in rounds)
        remedy = "Give data.describe a wider subject, or give more prompts in data.path."
        if num_written < (1 if self._base else MIN_GROUPS):
            raise NoNewPrompts(f"The target wrote only empty or repeated prompts, in {num_dropped} tries. {remedy}")

        log.info(
            "generate: the target wrote %d prompts; %d empty ones and near-duplicates are dropped.",
            min(num_written, num_wanted),
            num_dropped,
        )
        if num_written < num_wanted:
            log.warning("The target ran out of new prompts after %d of %d. %s", num_written, num_wanted, remedy)


def _new_share(rounds: list[_Round]) -> float:
    """Returns the share of the latest round's prompts that were kept."""
    return len(rounds[-1].texts) / rounds[-1].num_sampled if rounds else 1.0
