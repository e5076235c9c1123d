"""A large data set is tokenised once, by worker processes, and gives the corpus that a small one would."""

import json

import pytest
import tiny

from specalign import UserError
from specalign.data import tokenised_prompts
from specalign.data.corpus import Corpus
from specalign.data.prompts import read_prompts
from specalign.data.settings import DatasetSpec, DataSource
from specalign.data.tokenised_prompts import remove_other_tables, tokenise
from specalign.data.tokenization import PromptEncoder
from specalign.generation.builder import CorpusBuilder
from specalign.utils.digests import ListDigest, digest

ENCODER = PromptEncoder(tiny.make_tokenizer(), context=200, stop_ids=[tiny.EOS])


@pytest.fixture
def chats(tmp_path):
    """Writes chats of two turns, with repeats, rows that do not parse, and second turns that are too long."""
    lines = []
    for index in range(200):
        texts = [f"Ask {index % 190}", "Answer", "x" * 300 if index % 50 == 0 else "More", "Done"]
        messages = [{"role": ["user", "assistant"][turn % 2], "content": text} for turn, text in enumerate(texts)]
        lines.append("{torn" if index % 70 == 69 else json.dumps({"messages": messages[: 3 if index % 9 else 4]}))
    path = tmp_path / "chats.jsonl"
    path.write_text("\n".join(lines))
    return path


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(tokenised_prompts, "MAX_IN_MEMORY", 10)


def spec_of(path):
    return DatasetSpec((DataSource(str(path)),), every_turn=True, keeps_answers=True)


def test_workers_and_a_file_give_what_one_process_gives_in_memory(chats, tmp_path, monkeypatch):
    in_memory = tokenise(spec_of(chats), ENCODER, tmp_path / "prompts")
    assert not (tmp_path / "prompts").exists()

    monkeypatch.setattr(tokenised_prompts, "MAX_IN_MEMORY", 10)
    in_file = tokenise(spec_of(chats), ENCODER, tmp_path / "prompts")
    assert in_file.batches.exists() and in_file.summary == in_memory.summary
    assert [remark.count for remark in in_file.summary.reading.skipped + in_file.summary.reading.noted] == [2, 4, 10]

    prompts = read_prompts(spec_of(chats), ENCODER)
    table = in_file.open()
    assert list(table) == list(in_memory.open()) == prompts
    chosen = table[table.row_ids() % 3 == 0][::-1]
    assert chosen.prompt_lengths().tolist() == [len(prompt.token_ids) for prompt in chosen]
    assert chosen.kept_answer_lengths().tolist() == [len(prompt.answer_ids or ()) for prompt in chosen]


def test_the_file_is_reused_until_an_input_changes_or_it_is_damaged(large, chats, tmp_path, caplog):
    def is_tokenised(encoder=ENCODER):
        caplog.clear()
        stored = tokenise(spec_of(chats), encoder, tmp_path / "prompts")
        remove_other_tables(tmp_path / "prompts", stored)
        assert list(tmp_path.glob("prompts/*/prompts.arrow")) == [stored.batches]
        return "Reading" in caplog.text

    assert is_tokenised() and not is_tokenised()
    chats.write_text(chats.read_text().replace("Ask", "Say"))
    assert is_tokenised() and not is_tokenised()

    with next(tmp_path.glob("prompts/*/prompts.arrow")).open("r+b") as file:
        file.seek(5000)
        file.write(b"damage")
    assert is_tokenised()
    assert is_tokenised(PromptEncoder(tiny.make_tokenizer(swap=True), ENCODER.context, ENCODER.stop_ids))


def test_a_data_set_with_no_stamp_is_read_to_see_if_it_has_changed(large, chats, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenised_prompts, "stamp_files", lambda _: None)  # as for one on the Hub
    before = tokenise(spec_of(chats), ENCODER, tmp_path / "prompts").open()[0]
    chats.write_text(chats.read_text().replace("Ask", "Say"))
    assert tokenise(spec_of(chats), ENCODER, tmp_path / "prompts").open()[0].token_ids != before.token_ids


def test_too_many_bad_rows_leave_no_table(large, chats, tmp_path):
    with pytest.raises(UserError, match="cannot be used"):
        tokenise(spec_of(chats), PromptEncoder(ENCODER.tokenizer, context=50), tmp_path / "prompts")
    assert not list(tmp_path.rglob("*.arrow"))


def test_a_resume_reads_no_prompt_again(zoo, chats, tmp_path, monkeypatch, caplog):
    settings = [f"target.model={zoo.folder('llama')}", f"data.path={chats}", "data.answers=keep", "data.max_rows=30"]
    settings += ["stage=generate", "generate.max_new_tokens=2"]
    tiny.command(f"run_dir={tmp_path}/small", *settings)

    monkeypatch.setattr(tokenised_prompts, "MAX_IN_MEMORY", 10)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(CorpusBuilder, "finish", lambda *_: 1 / 0)
        tiny.command(f"run_dir={tmp_path}/large", *settings)

    caplog.clear()
    for _ in ("finishes the corpus", "reuses it"):
        tiny.command(f"run_dir={tmp_path}/large", *settings)
    assert "Reading" not in caplog.text
    assert Corpus(tmp_path / "large" / "corpus").id == Corpus(tmp_path / "small" / "corpus").id
    assert not (tmp_path / "large" / ".corpus.prompts").exists()


@pytest.mark.parametrize("items", [[], [1], [{"b": [1, 2], "a": "é"}, None]])
def test_a_list_has_the_same_digest_item_by_item(items):
    list_digest = ListDigest()
    for item in items:
        list_digest.append(item)
    assert list_digest.value == digest(items)
