"""Works out which prompts a command has to answer, and the split of each."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from specalign.data import recipe as inputs
from specalign.data.corpus import Corpus
from specalign.data.growth import find_new_prompts, known_splits
from specalign.data.manifest import CorpusOrigin, EarlierCorpus, ReadSummary, SyntheticRows
from specalign.data.misreadings import show_first_prompt
from specalign.data.prompt_table import PromptTable, key_numbers
from specalign.data.recipe import without_defaults
from specalign.data.settings import DatasetSpec
from specalign.data.splits import MIN_GROUPS, TEST, TRAIN, VALIDATION, all_in, assign_splits, extend_splits
from specalign.data.tokenised_prompts import TokenisedPrompts, tokenise
from specalign.generation.partial_corpus import PartialCorpus
from specalign.workspace.recipes import corpus_recipe
from specalign.workspace.run import Run

log = logging.getLogger(__name__)

_NO_SYNTHETIC_ROWS = {inputs.SYNTHETIC_ROWS: 0, inputs.DESCRIBE: None}


@dataclass(frozen=True)
class Addition:
    """Holds prompts whose answers will make a corpus, or extend one."""

    prompts: PromptTable
    splits: NDArray  # one for each prompt
    origin: CorpusOrigin  # of the corpus that results, without what is known only once they are answered
    tokenised: TokenisedPrompts  # the table that `prompts` selects from
    base: Corpus | None = None  # the corpus that they extend
    replaced: Corpus | None = None  # the corpus whose splits a new one takes over
    text_file: Path | None = None  # of prompts that the target wrote; it is kept in the corpus


def read_given_prompts(run: Run) -> TokenisedPrompts:
    """Has rank 0 tokenise and check the prompts of the section `data`."""
    data = run.config.data
    if not data.names_prompts:
        log.info("data.path is not set, so the bundled, model-written prompts are used.")
    tokenised = _tokenise(run, data.dataset_spec)

    first = tokenised.open()[0]
    show_first_prompt(run.encoder.tokenizer, first.token_ids, first.place)
    return tokenised


def first_addition(run: Run, given: TokenisedPrompts, replaced: Corpus | None) -> Addition:
    """Returns all the given prompts, for a new corpus. They keep any split that they have in `replaced`."""
    prompts = given.open()
    splits, replaced = _split_new_corpus(run, prompts, replaced, run.config.data.num_synthetic_rows)
    origin = _new_origin(run, given, replaced)
    origin = replace(origin, recipe=without_defaults(origin.recipe | _NO_SYNTHETIC_ROWS))
    return Addition(prompts, splits, origin, given, replaced=replaced)


def appended_prompts(run: Run, given: TokenisedPrompts, base: Corpus) -> Addition | None:
    """Returns the given prompts that the corpus lacks, or None unless they are all that has changed."""
    prompts = given.open()
    is_new = run.process_group.on_main(lambda: find_new_prompts(base, prompts))
    if is_new is None or not is_new.any():
        return None

    splits = _split(run, prompts, base, base.manifest.num_synthetic_rows)
    origin = replace(
        _grown_origin(base),
        is_judged_on_synthetic=base.manifest.is_judged_on_synthetic and not {VALIDATION, TEST} <= set(splits),
        recipe=base.manifest.recipe | {inputs.PROMPTS: given.summary.content},
        reading=given.summary.reading,
        prompt_files=given.summary.files,
        has_bundled_prompts=not run.config.data.names_prompts,
    )
    return Addition(prompts[is_new].numbered_from(base.end_row_id), splits[is_new], origin, given, base)


def synthetic_addition(
    run: Run, text_file: Path, base: Corpus | None, given: TokenisedPrompts | None, replaced: Corpus | None
) -> Addition:
    """Returns the prompts in `text_file`, which the target wrote. They are held out only where no others are.

    `given` and `replaced` count only for a new corpus, which has no `base`.
    """
    tokenised = _tokenise(run, DatasetSpec.of(str(text_file), apply_template=True))
    first_row_id = base.end_row_id if base else 0
    prompts = tokenised.open().numbered_from(first_row_id)
    data = run.config.data

    if base is None:
        splits, replaced = _split_new_corpus(run, prompts, replaced, num_synthetic=0)
        origin = replace(_new_origin(run, given, replaced), is_judged_on_synthetic=True)
    else:
        wanted = {inputs.SYNTHETIC_ROWS: data.num_synthetic_rows, inputs.DESCRIBE: data.describe}
        origin = replace(_grown_origin(base), recipe=without_defaults(base.manifest.recipe | wanted))
        splits = all_in(TRAIN, len(prompts))
        if base.manifest.is_judged_on_synthetic:
            share = min(data.held_out_fraction, data.max_held_out / (base.manifest.num_rows + len(prompts)))
            no_prompt = np.zeros(len(prompts), bool)
            splits = extend_splits(prompts.keys(), known_splits(base, prompts), no_prompt, share, data.max_held_out)

    rows = SyntheticRows(first_row_id, len(prompts))
    origin = replace(origin, synthetic=[*origin.synthetic, rows])
    return Addition(prompts, splits, origin, tokenised, base, replaced=None if base else replaced, text_file=text_file)


def _tokenise(run: Run, dataset_spec: DatasetSpec) -> TokenisedPrompts:
    encoder = run.encoder
    folder = PartialCorpus(run.corpus_folder).prompts_folder
    return run.process_group.on_main(lambda: tokenise(dataset_spec, encoder, folder))


def _new_origin(run: Run, given: TokenisedPrompts | None, replaced: Corpus | None) -> CorpusOrigin:
    return CorpusOrigin(
        target=run.source.identity(),
        recipe=corpus_recipe(run) | {inputs.PROMPTS: given.summary.content if given else None},
        settings={},
        reading=given.summary.reading if given else ReadSummary(),
        prompt_files=given.summary.files if given else None,
        has_bundled_prompts=bool(given) and not run.config.data.names_prompts,
        replaced=replaced.manifest.own_ids if replaced else [],
    )


def _grown_origin(base: Corpus) -> CorpusOrigin:
    origin = CorpusOrigin(**{name: getattr(base.manifest, name) for name in CorpusOrigin.__dataclass_fields__})
    return replace(origin, grown_from=[*origin.grown_from, EarlierCorpus(base.id, base.end_row_id)])


def _split_new_corpus(
    run: Run, prompts: PromptTable, replaced: Corpus | None, num_synthetic: int
) -> tuple[NDArray, Corpus | None]:
    """Returns the splits, and `replaced` unless its splits cannot be kept."""
    if replaced:
        splits = _split(run, prompts, replaced, num_synthetic)
        if set(splits) == {TRAIN, VALIDATION, TEST}:
            return splits, replaced
        log.warning("These prompts lack one of the earlier splits. They are split anew, and drafters start afresh.")
    return _split(run, prompts, None, num_synthetic), None


def _split(run: Run, prompts: PromptTable, earlier: Corpus | None, num_synthetic: int) -> NDArray:
    """Returns each prompt's split. Prompts that `eval.path` has too go to the test split if possible."""
    data = run.config.data
    is_shared = np.isin(prompts.keys(), key_numbers(run.eval_keys))
    groups = prompts.first_turn_keys()
    known = known_splits(earlier, prompts) if earlier else all_in(None, len(prompts))

    if known.astype(bool).any() or (earlier and len(np.unique(groups)) < MIN_GROUPS):
        splits = extend_splits(groups, known, is_shared, data.held_out_fraction, data.max_held_out)
    else:
        splits = assign_splits(groups, is_shared, data.held_out_fraction, data.max_held_out, num_synthetic)

    if is_shared.any():
        num_in_test = (splits[is_shared] == TEST).sum()
        log.warning(
            "%d prompt(s) are in eval.path too, and %d of them are kept from training.", is_shared.sum(), num_in_test
        )
    return splits
