"""Compares a data set's prompts with those of a corpus, to find which are new and which splits must stay."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from specalign.data.corpus import EARLIER_SPLITS, Corpus
from specalign.data.prompt_table import PromptTable, key_numbers
from specalign.data.splits import TEST, TRAIN, VALIDATION, all_in
from specalign.data.table import ExampleTable
from specalign.utils.errors import UserError, first_line

_SPLITS = (TEST, VALIDATION, TRAIN)


def known_splits(corpus: Corpus, prompts: PromptTable) -> NDArray:
    """Returns the split that each prompt has in the corpus, or had in one that it replaced, or None."""
    keys = prompts.keys()
    splits = all_in(None, len(prompts))
    # Training comes last, and so wins if a prompt has had several splits.
    for split, split_keys in _keys_by_split(corpus).items():
        splits[np.isin(keys, split_keys)] = split
    return splits


def write_earlier_splits(folder: Path, replaced: Corpus) -> None:
    """Stores the splits of a corpus whose drafter will continue, for the prompts that its successor takes up later."""
    save_file(_keys_by_split(replaced), folder / EARLIER_SPLITS, metadata={"format_version": "1"})


def _keys_by_split(corpus: Corpus) -> dict[str, NDArray]:
    keys = {split: key_numbers(corpus.examples(split).prompt_keys()) for split in _SPLITS}
    if not corpus.manifest.replaced:
        return keys

    try:
        earlier = load_file(corpus.folder / EARLIER_SPLITS)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {corpus.folder / EARLIER_SPLITS}: {first_line(error)}. Restore it.") from error
    return {split: np.union1d(keys[split], earlier[split]) for split in _SPLITS}


def find_new_prompts(corpus: Corpus, prompts: PromptTable) -> NDArray | None:
    """Returns whether each prompt is one that the corpus lacks, wherever it stands among the others.

    Returns None if the data set has lost one of the corpus's prompts, or has changed an answer that was kept.
    """
    tables = [corpus.examples(split) for split in _SPLITS]
    given = [table.where(~corpus.is_synthetic(table.row_ids())) for table in tables]
    old_keys = np.sort(key_numbers(key for table in given for key in table.prompt_keys()))

    # A prompt may occur several times, and only those beyond the corpus's count are new.
    keys = prompts.keys()
    num_in_corpus = np.searchsorted(old_keys, keys, side="right") - np.searchsorted(old_keys, keys)
    is_new = _earlier_occurrences(keys) >= num_in_corpus

    if np.count_nonzero(~is_new) != len(old_keys) or not _has_kept_answers(given, prompts[~is_new]):
        return None
    return is_new


def _earlier_occurrences(keys: NDArray) -> NDArray:
    order = np.argsort(keys, kind="stable")
    counts = np.empty(len(keys), np.int64)
    counts[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counts


def _has_kept_answers(tables: list[ExampleTable], prompts: PromptTable) -> bool:
    with_answers = prompts[prompts.kept_answer_lengths() > 0]
    if not with_answers:
        return True

    stored = {
        hash((example.prompt_key, *example.input_ids[len(example.prompt_ids) :]))
        for table in tables
        for example in table
    }
    return all(hash((prompt.key, *(prompt.answer_ids or ()))) in stored for prompt in with_answers)
