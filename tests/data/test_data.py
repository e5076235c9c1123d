"""The splits, the corpus on disk, and the bundled prompts."""

import random

import numpy as np
import pytest
import tiny

from specalign import UserError
from specalign.data.corpus import Corpus, write_corpus
from specalign.data.example import Example
from specalign.data.manifest import CorpusOrigin
from specalign.data.prompt_table import key_numbers
from specalign.data.prompts import Prompt, spread_over_categories
from specalign.data.splits import assign_splits
from specalign.target.identity import ModelIdentity
from specalign.utils.digests import digest
from specalign.utils.files import staged_folder
from specalign.utils.paths import bundled

ORIGIN = CorpusOrigin(target=ModelIdentity("org/target", None, "0"), recipe={}, settings={})


def test_splits_are_disjoint_complete_and_keep_duplicates_together():
    def splits_of(keys, fraction, most, num_reserved=0):
        return assign_splits(keys, np.arange(len(keys)) < num_reserved, fraction, most).tolist()

    keys = key_numbers(digest(index % 12_000) for index in range(12_501))
    splits = splits_of(keys, 0.2, 10**6)
    assert splits[:501] == splits[12_000:]
    assert [splits[:12_000].count(split) for split in ("train", "validation", "test")] == [7200, 2400, 2400]
    assert splits_of(keys[::-1], 0.2, 10**6) == splits[::-1]
    assert sorted(splits_of(keys[:3], 0.49, 9)) == ["test", "train", "validation"]
    assert splits_of(keys[:50], 0.1, 9, num_reserved=10)[:10] == ["test"] * 10
    with pytest.raises(UserError, match="2 distinct"):
        splits_of(keys[:2].repeat(5), 0.1, 9)


def test_a_sample_is_spread_over_categories():
    prompts = [Prompt(index, "abc"[index // 10], [], "") for index in range(21)]
    assert [prompt.row_id for prompt in spread_over_categories(prompts, 5)] == [0, 10, 20, 1, 11]


def test_the_bundled_prompts_are_distinct_and_varied():
    conversations = tiny.conversations(bundled("data") / "prompts.jsonl")
    assert len({c.messages[0]["content"] for c in conversations}) == 300
    assert len({c.category for c in conversations}) == 10


def test_a_corpus_of_several_parts_reads_back_or_says_that_it_is_damaged(tmp_path):
    examples = [Example(index, "train", "c", [index, 1], [0, 1], "stop") for index in range(5000)]
    write_corpus(tmp_path, examples, ORIGIN)
    assert list(Corpus(tmp_path).examples("train")) == examples
    (tmp_path / "part-00001.parquet").write_bytes(b"torn")
    with pytest.raises(UserError, match="damaged"):
        Corpus(tmp_path).examples("train")


def test_examples_on_disk_are_truncated_and_counted_like_examples_in_memory(tmp_path, caplog):
    rng = random.Random(0)
    examples = []
    for index in range(700):
        mask = [0] * rng.randint(1, 12) + [1] * rng.randint(1, 9)
        examples.append(
            Example(index, rng.choice(["train", "test"]), "", rng.choices(range(99), k=len(mask)), mask, "stop")
        )
    write_corpus(tmp_path, examples, ORIGIN)
    whole = Corpus(tmp_path).examples("train")
    table = whole.usable(10)
    cut = [example.truncated(10) for example in examples if example.split == "train" and example.loss_mask[:10][-1]]

    assert list(table) == cut and f"{len(whole) - len(cut)} train row(s) are dropped" in caplog.text
    assert table.num_labels().tolist() == [sum(example.loss_mask) for example in cut] and table.longest() == 10
    written = [token for example in cut for token in example.input_ids[len(example.prompt_ids) :]]
    assert [token for tokens in table.answer_tokens() for token in tokens] == written
    assert table.row_ids().tolist() == [example.row_id for example in cut] and list(table[3::50]) == cut[3::50]
    with pytest.raises(UserError, match=r"train\.max_length"):
        whole.usable(1)


def test_a_failed_write_leaves_the_old_folder(tmp_path):
    with staged_folder(tmp_path / "out") as folder:
        (folder / "old").touch()
    with pytest.raises(OSError), staged_folder(tmp_path / "out") as folder:
        (folder / "new").touch()
        raise OSError("disk full")
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "old"]
