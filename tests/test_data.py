import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

from specalign import UserError
from specalign.data.corpus import Corpus, write_corpus
from specalign.data.prompts import Prompt, encode_prompts, read_conversations, spread_over_categories
from specalign.data.rows import Row
from specalign.data.splits import assign_splits
from specalign.files import bundled, digest, staged_folder
from specalign.target.chat import encode_chat

TEMPLATES = {
    "chatml": tiny.CHATML,
    "llama3": "{{ bos_token }}{% for m in messages %}<h>{{ m.role }}</h>\n\n{{ m.content }}<eot>{% endfor %}"
    "{% if add_generation_prompt %}<h>assistant</h>\n\n{% endif %}",
    "gemma": "{{ bos_token }}{% for m in messages %}<turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ m.content }}<end>\n{% endfor %}{% if add_generation_prompt %}<turn>model\n{% endif %}",
}


def user(text):
    return {"role": "user", "content": text}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize("template", [*TEMPLATES.values(), None], ids=[*TEMPLATES, "none"])
def test_a_prompt_has_exactly_one_bos(template):
    ids = encode_chat(tiny.make_tokenizer(template), [user("Hi")])
    assert ids[0] == tiny.BOS and ids.count(tiny.BOS) == 1


@pytest.mark.parametrize("template", TEMPLATES)
def test_only_the_answer_is_supervised_and_its_ids_are_kept(tmp_path, monkeypatch, template):
    """The answer repeats text of the prompt, and spells "ab" with two tokens where the tokenizer would use one."""
    from specalign.decoding.batch import Answer

    tokenizer = tiny.make_tokenizer(TEMPLATES[template])
    answer = [*tokenizer.convert_tokens_to_ids(list("OKab")), tiny.EOS]
    assert len(tokenizer.encode("OKab", add_special_tokens=False)) == 3
    monkeypatch.setattr(
        "specalign.stages.answering.answer_all", lambda _, r, *a: enumerate([Answer(answer, "stop", {})] * len(r))
    )
    chats = [[user(f"Say OK {index}"), {"role": "assistant", "content": "old"}] for index in range(3)]
    data = write(tmp_path / "data.jsonl", [{"messages": chat} for chat in chats])
    model = tiny.make_model(tmp_path / "model", tokenizer=tokenizer)
    tiny.command("stage=generate", f"run_dir={tmp_path}/run", f"target.model={model}", f"data.path={data}")
    (row,) = Corpus(tmp_path / "run" / "corpus").rows("train")
    prompt = tokenizer.apply_chat_template(chats[row.row_id][:1], add_generation_prompt=True, return_dict=False)
    assert (row.input_ids, row.loss_mask) == (prompt + answer, [0] * len(prompt) + [1] * 5)


def test_every_container_reads_alike(tmp_path):
    rows = [{"category": "x", "turns": ["007", "later"]}, {"category": "y", "turns": ["naïve ☃", "later"]}]
    (tmp_path / "parts").mkdir()
    write(tmp_path / "parts" / "a.jsonl", rows[:1]), write(tmp_path / "parts" / "b.jsonl", rows[1:])
    (tmp_path / "list.json").write_text(json.dumps(rows))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "table.parquet")
    write(tmp_path / "lines [1].jsonl", rows)
    for name in ("lines [1].jsonl", "list.json", "table.parquet", "parts"):
        read = [(c.row_id, c.category, c.messages) for c in read_conversations(str(tmp_path / name))]
        assert read == [(0, "x", [user("007")]), (1, "y", [user("naïve ☃")])], name


def test_earlier_turns_are_context_and_the_last_answer_is_dropped(tmp_path):
    chat = [{"role": "system", "content": "s"}, user("a"), {"role": "assistant", "content": "b"}, user("c")]
    path = write(tmp_path / "a.jsonl", [{"messages": [*chat, {"role": "assistant", "content": "d", "name": "n"}]}])
    assert read_conversations(path)[0].messages == chat


def test_odd_rows_are_skipped_with_their_numbers(tmp_path, caplog):
    chats = [[user("fine")], [], [{"role": "wizard", "content": "x"}], [user(" ")], [user("long " * 99)], None]
    path = write(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats])
    prompts = encode_prompts(path, read_conversations(path), tiny.make_tokenizer(), 64)
    assert [prompt.row_id for prompt in prompts] == [0]
    for reason in ("no user turn (row 2)", "unknown role (row 3)", "empty (row 4)", "64 tokens (row 5)", "(row 6)"):
        assert reason in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "is empty"),
        ("a.jsonl", '{"turns": ["a"]}\n{"turns": [\n', "Cannot read prompts"),
        ("a.jsonl", '{"question": "a"}\n', r"no `messages` or `turns`.*question"),
        ("a.docx", "x", "must be .jsonl"),
        ("a.jsonl", None, "does not exist"),
    ],
)
def test_unusable_files_name_their_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read_conversations(str(tmp_path / name))


def test_splits_are_disjoint_complete_and_keep_duplicates_together():
    prompts = [Prompt(index, "", [], digest(index % 12_000)) for index in range(12_501)]
    splits = assign_splits(prompts, 0.2, 10**6)
    assert splits[:501] == splits[12_000:]
    assert [splits[:12_000].count(split) for split in ("train", "validation", "test")] == [7200, 2400, 2400]
    assert assign_splits(prompts[::-1], 0.2, 10**6) == splits[::-1]
    assert sorted(assign_splits(prompts[:3], 0.49, 9)) == ["test", "train", "validation"]
    assert assign_splits(prompts[:50], 0.1, 9, {digest(index) for index in range(10)})[:10] == ["test"] * 10
    with pytest.raises(UserError, match="2 distinct"):
        assign_splits(prompts[:2] * 5, 0.1, 9)


def test_a_sample_is_spread_over_categories():
    prompts = [Prompt(index, "abc"[index // 10], [], "") for index in range(21)]
    assert [prompt.row_id for prompt in spread_over_categories(prompts, 5)] == [0, 10, 20, 1, 11]


def test_the_bundled_prompts_are_distinct_and_varied():
    conversations = read_conversations(str(bundled("data") / "prompts.jsonl"))
    assert len({c.messages[0]["content"] for c in conversations}) == 300
    assert len({c.category for c in conversations}) == 10


def test_a_corpus_of_several_parts_reads_back_or_says_that_it_is_damaged(tmp_path):
    rows = [Row(index, "train", "c", [index, 1], [0, 1], "stop") for index in range(5000)]
    write_corpus(tmp_path, rows, {})
    assert list(Corpus(tmp_path).rows("train")) == rows
    (tmp_path / "part-00001.parquet").write_bytes(b"torn")
    with pytest.raises(UserError, match="damaged"):
        Corpus(tmp_path).rows("train")


def test_rows_on_disk_are_cut_and_counted_like_rows_in_memory(tmp_path, caplog):
    rng, rows = random.Random(0), []
    for index in range(700):
        mask = [0] * rng.randint(1, 12) + [1] * rng.randint(1, 9)
        rows.append(Row(index, rng.choice(["train", "test"]), "", rng.choices(range(99), k=len(mask)), mask, "stop"))
    write_corpus(tmp_path, rows, {})
    whole = Corpus(tmp_path).rows("train")
    table, cut = (
        whole.usable(10),
        [row.truncated(10) for row in rows if row.split == "train" and row.loss_mask[:10][-1]],
    )
    assert list(table) == cut and f"{len(whole) - len(cut)} train row(s) are dropped" in caplog.text
    assert table.num_labels().tolist() == [sum(row.loss_mask) for row in cut] and table.longest() == 10
    written = [token for row in cut for token in row.input_ids[len(row.prompt_ids) :]]
    assert [token for tokens in table.answer_tokens() for token in tokens] == written
    assert table.row_ids().tolist() == [row.row_id for row in cut] and list(table[3::50]) == cut[3::50]
    with pytest.raises(UserError, match=r"train\.max_length"):
        whole.usable(1)


def test_a_failed_write_leaves_the_old_folder(tmp_path):
    with staged_folder(tmp_path / "out") as folder:
        (folder / "old").touch()
    with pytest.raises(OSError), staged_folder(tmp_path / "out") as folder:
        (folder / "new").touch()
        raise OSError("disk full")
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "old"]
