"""Prompt files as people save them."""

import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

from specalign import UserError
from specalign.cli.compose import compose_command
from specalign.data.corpus import Corpus
from specalign.data.prompts import digest_conversations
from specalign.data.readers import local_files
from specalign.data.settings import DatasetSpec, DataSource

PROMPTS = ["007", "Why is the café naïve, really?", 'Say "hi"; then | leave', "[INST] 1,50 €", "NULL"]
ROWS = [{"prompt": prompt} for prompt in PROMPTS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TEXT = "\n".join(PROMPTS) + "\n"


def table(separator=",", header=("id", "prompt"), **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **options).writerows([*filter(None, [header]), *enumerate(PROMPTS)])
    return text.getvalue()


def parquet():
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(ROWS), file)
    return file.getvalue()


def save(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def texts(path, **options):
    return [conversation.messages[-1]["content"] for conversation in tiny.conversations(path, **options)]


SAME = {
    "lines [1].jsonl": LINES,
    "blank-rows.jsonl": "\n\n" + LINES.replace("\n", "\r\n  \r\n"),
    "strings.jsonl": "".join(json.dumps(prompt) + "\n" for prompt in PROMPTS),
    "utf16.jsonl": LINES.encode("utf-16"),
    "windows.jsonl": LINES.encode("cp1252"),
    "commas.jsonl": "// exported\n" + LINES.replace("\n", ",\n"),
    "a-list.jsonl": json.dumps(ROWS),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "lines.json": LINES,
    "lines.csv": LINES,
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "zipped.jsonl": gzip.compress(LINES.encode("utf-8-sig")),
    "not-zipped.jsonl.gz": LINES,
    "gzip-named-as.xz": gzip.compress(table().encode()),
    "two-members.jsonl.gz": gzip.compress(LINES[:30].encode()) + gzip.compress(LINES[30:].encode()),
    "table.parquet.gz": gzip.compress(parquet()),
    "list.json": json.dumps(ROWS, indent=2),
    "list.txt": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "row-a-line.json": "[\n" + LINES.replace("\n", ",\n") + "]",
    "fenced.json": f"```json\n{json.dumps(PROMPTS)}\n```",
    "wrapped.json": json.dumps({"version": 2, "Questions": PROMPTS}),
    "wrapped-chats.json": json.dumps({"conversations": ROWS}, indent=1),
    "table.parquet": parquet(),
    "table.bin": parquet(),
    "plain.csv": table(),
    "excel.csv": ("sep=;\r\n" + table(";", ("ID", " Prompt "))).encode("cp1252"),
    "titled.csv": "Prompts\nExported in May,\n,\n" + table(header=("No.", "QUESTION:")) + ",\n\n",
    "quoted.tsv": table("\t", quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "unicode-text.txt": table("\t").encode("utf-16"),
    "pipes.json": table("|"),
    "joined.csv": table().replace("2,", "id,prompt\n2,", 1),
    "old-mac.csv": table(lineterminator="\r"),
    "typed.csv": "question\n" + TEXT,
    "ragged.csv": table(header=("id", "prompt", "notes")),
    "columns.json": json.dumps({"prompt": PROMPTS, "tags": ["a"]}),
    "plain.txt": TEXT,
    "spaced.txt": TEXT.replace("\n", " \r\n\r\n").encode("utf-8-sig"),
    "no-extension": TEXT,
}


@pytest.mark.parametrize("name", SAME)
def test_every_way_of_saving_gives_the_same_corpus(tmp_path, name, caplog):
    saved = tiny.conversations(save(tmp_path, name, SAME[name]))
    clean = tiny.conversations(save(tmp_path, "clean.jsonl", LINES))
    assert [conversation.messages for conversation in saved] == [[{"role": "user", "content": p}] for p in PROMPTS]
    assert digest_conversations(saved) == digest_conversations(clean) and "Skipped" not in caplog.text


@pytest.mark.parametrize("text", ["充楷淡赣", "Мидо Могупе", "Ã© is mojibake", "\ufffd stays", "👩‍💻"])
def test_valid_utf8_is_never_taken_for_a_code_page(tmp_path, text):
    assert texts(save(tmp_path, "a.txt", f"{text}\n")) == [text]


@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("byte_order_mark", ["", "\ufeff"], ids=["no-bom", "bom"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_needs_no_setting(tmp_path, caplog, encoding, byte_order_mark, compress):
    lines = ["Où est le café ?", "Почему небо голубое?", "空はなぜ青い", "Explain 👩‍💻"]
    content = (byte_order_mark + "\n".join(lines)).encode(encoding)
    assert texts(save(tmp_path, "a.txt", compress(content))) == lines
    assert "cp1252" not in caplog.text


@pytest.mark.parametrize("text", ["café", "Wie heißt die Straße?", "¿Por qué?", "Is 5 € “cheap”?", "½ cup at 20 °C"])
@pytest.mark.parametrize("num_ascii_lines", [0, 2000])
def test_western_text_is_read_as_cp1252_with_a_warning(tmp_path, caplog, text, num_ascii_lines):
    lines = [*["Why is the sky blue?"] * num_ascii_lines, text]
    assert texts(save(tmp_path, "a.txt", "\n".join(lines).encode("cp1252"))) == lines
    assert "read as Western European (cp1252)" in caplog.text


@pytest.mark.parametrize("text", ["Où est le café ?", "Почему небо голубое?", "空はなぜ青い", "🙂"])
def test_a_broken_byte_in_utf8_skips_only_its_row(tmp_path, caplog, text):
    """Statistical detectors take such a file for a code page, and so garble the good rows."""
    line = f"{text}\n".encode()
    assert texts(save(tmp_path, "a.txt", line + b"caf\xe9\n" + line)) == [text, text]
    assert "Skipped 1 of the 3 rows" in caplog.text


def test_text_that_starts_like_bzip2_is_text(tmp_path):
    assert texts(save(tmp_path, "a.txt", "BZh starts which files?\n")) == ["BZh starts which files?"]


def test_a_long_file_is_read_across_the_end_of_its_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(local_files, "_HEAD_SIZE", 101)
    lines = ["é" * 30] * 9
    assert texts(save(tmp_path, "a.txt", "\n".join(lines))) == lines


def test_what_is_ambiguous_has_a_setting(tmp_path, caplog):
    russian = save(tmp_path, "a.txt", "Почему небо голубое?\n".encode("cp1251"))
    assert texts(russian, encoding="cp1251") == ["Почему небо голубое?"]
    assert texts(save(tmp_path, "b.csv", table(header=None)), column="2") == PROMPTS
    assert texts(save(tmp_path, "c.csv", table(header=("prompt", "User Text"))), column="user text") == PROMPTS
    paragraphs = save(tmp_path, "d.txt", "One,\n  two.\n\nThree,\nfour.\n")
    assert texts(paragraphs, text_rows="paragraphs") == ["One,\n  two.", "Three,\nfour."]
    assert len(texts(paragraphs)) == 4 and "data.text_rows=paragraphs" in caplog.text


@pytest.mark.parametrize(
    "lines",
    [
        ["Answer this, question", "Why?", "text"],
        ["Why?", "Translate: hello, user", "So, next?"],
        ['["a" or "b"] which?'],
    ],
)
def test_a_prompt_that_looks_like_a_header_or_json_stays_a_prompt(tmp_path, lines):
    assert texts(save(tmp_path, "a.txt", "\n".join(lines))) == lines


def test_a_single_row_is_not_taken_apart(tmp_path):
    assert texts(save(tmp_path, "a.json", '{"question": "Where?", "choices": ["Paris", "Rome"]}')) == ["Where?"]
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    assert [turn.messages for turn in tiny.conversations(save(tmp_path, "b.json", json.dumps(chat)))] == [chat]
    assert texts(save(tmp_path, "c.csv", 'prompt\n"Hello" in French?\n')) == ['"Hello" in French?']


def test_an_ambiguous_prompt_column_is_named_in_a_warning(tmp_path, caplog):
    texts(save(tmp_path, "a.csv", "id,user,assistant\n1,Why?,So.\n"))
    assert "is taken as the prompt" not in caplog.text
    texts(save(tmp_path, "b.csv", "id,user,request\n1,alice,Why?\n"))
    assert "the column user is taken as the prompt" in caplog.text


def test_sources_of_one_name_stay_apart_in_a_mix(tmp_path):
    sources = tuple(DataSource(str(save(tmp_path, f"{folder}/train.txt", TEXT))) for folder in "ab")
    assert len({conversation.place for conversation in tiny.conversations(DatasetSpec(sources))}) == 10


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "is empty"),
        ("a.json", json.dumps(ROWS, indent=1)[:-2], "may have been cut short"),
        ("a.json", "[\n{'prompt': 1}\n]", "line 2, column 2"),
        ("a.json", "[" * 100_000, "nested more than 64"),
        ("a.jsonl", "Why?\nHow?\n", "name it .txt"),
        ("a.jsonl", '{"ask": "a"}\n', r"no known column among \['ask'\].*data.column"),
        ("a.jsonl", '{"prompt": "a", "question": "b"}\n', "both prompt and question"),
        ("a.csv", table(header=("id", "ask")), r"first row is \['id', 'ask'\]"),
        ("a.txt", table("\t", None), "data.column=1"),
        ("a.csv", "id,type,request\n1,question,Why?\n2,task,Do.\n", "has no header with"),
        ("a.csv", "id,role,content\n1,user,Why?\n", "it is one message"),
        ("a.tsv", 'id\tprompt\n1\t"Hello\n2\tb\n3\ta pipe of 5"\n', "quote that opens on line 2"),
        ("a.jsonl", '{"questions": ["a", "b"]}\n' * 2, "give each its own row"),
        ("a.json", '{"prompt": {"0": "a"}}', "orient='records'"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns named prompt"),
        ("a.csv", 'id,prompt\n1,"open\n2,b\n3,c\n', "quote that opens on line 2"),
        ("a.txt", "Почему небо голубое?".encode("cp1251"), "data.encoding"),
        ("a.txt", "空はなぜ青いのですか".encode("shift_jis"), "data.encoding"),
        ("a.txt", "为什么天空是蓝色的".encode("gbk"), "data.encoding"),
        ("a.txt", (TEXT * 9).encode("ascii", "ignore") + "Γιατί;".encode("cp1253"), "data.encoding"),
        ("a.csv", b"PK\x03\x04...", "spreadsheet"),
        ("a.txt", b"image\0\0\0\0" * 9, "not a text file"),
        ("a.gz", gzip.compress(LINES.encode())[:-9], "cut short"),
        ("a.gz", gzip.compress(LINES.encode())[:10] + b"\xff" * 99, "damaged"),
        ("a.jsonl.xz", lzma.compress(LINES.encode()), "archive"),
        ("a.parquet", parquet()[:-20], "cut short"),
        ("a.gz", gzip.compress(b"x" * (17 << 20)), "Line 1 .* more than 16,777,216 characters"),
        ("a.jsonl", "{}\n" * 5000, "starts with no usable row"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_unusable_files_name_their_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        texts(save(tmp_path, name, content))


def test_only_the_bad_rows_are_skipped(tmp_path, caplog):
    lines = b'{"prompt": "caf\xc3\xa9"}\n\n{"prompt": "caf\xe9"}\n{"prompt": \n{"prompt": "na\xc3\xafve"}\n'
    deep = b'{"prompt": "a", "tools": [{"a": ' + b"[" * 99 + b"]" * 99 + b"}]}\n"
    assert texts(save(tmp_path, "a.jsonl", lines + deep)) == ["café", "naïve"]
    assert texts(save(tmp_path, "a.csv", 'id,prompt\n1,"two\nlines"\n2,a, b\n3,"x"y\n4,\n')) == ["two\nlines"]
    reasons = ["read in (line 3)", "Expecting value (line 4)", "64 deep (line 6)"]
    for reason in [*reasons, "unquoted? (line 4)", "needs them (line 5)", "empty (line 6)"]:
        assert reason in caplog.text


def test_too_many_bad_rows_stop_the_run(tmp_path):
    path = save(tmp_path, "a.jsonl", LINES * 8 + "{}\n" * 11)
    with pytest.raises(UserError, match=r"(?s)11 of the 51 rows.*data.max_skipped"):
        texts(path)
    assert len(texts(DatasetSpec((DataSource(str(path)),), max_skipped=0.25))) == 40


def test_folders_and_globs_take_files_of_any_kind(tmp_path, caplog):
    for name, content in {
        "a.jsonl": LINES + "{}\n",
        "more/b.CSV": table(),
        "README.txt": "No.",
        ".c.txt": "No.",
    }.items():
        save(tmp_path, name, content)
    assert texts(tmp_path) == PROMPTS * 2 and "(a.jsonl line 6)" in caplog.text
    assert texts(tmp_path / "**" / "b.*") == PROMPTS
    for location, message in {"*.tsv": "No file matches", "d.jsonl": "does not exist"}.items():
        with pytest.raises(UserError, match=message):
            texts(tmp_path / location)


def test_a_mix_follows_its_weights_and_is_remembered(zoo, tmp_path, monkeypatch, caplog):
    asked = []

    def hub(**request):
        asked.append(request)
        return ({"ask": f"Hub {index}"} for index in range(10**9))

    monkeypatch.setattr("datasets.load_dataset", hub)
    monkeypatch.chdir(tmp_path)
    save(tmp_path, "a.txt", TEXT)
    mix = "data.mix=[{path:a.txt,weight:1},{path:org/set,subset:en,split:2024,column:ask,weight:3}]"
    common = [f"run_dir={tmp_path}/run", f"target.model={zoo.folder('llama')}", "generate.max_new_tokens=2"]
    tiny.command(*common, "stage=generate", mix, "data.max_rows=12")
    corpus = Corpus(tmp_path / "run" / "corpus")
    categories = [example.category for split in corpus.manifest.splits for example in corpus.examples(split)]
    assert (categories.count("a.txt"), categories.count("set en")) == (3, 9)
    assert asked[0] == {"path": "org/set", "name": "en", "split": "2024", "streaming": True}
    monkeypatch.chdir(zoo.root)
    tiny.command(*common[:1], "stage=generate")
    assert "reusing the corpus" in caplog.text
    assert compose_command([common[0], "data.path=b.txt"]).config.data.mix == []
    assert len(tiny.conversations(compose_command([common[0], "data.max_rows=null"]).config.data.dataset_spec)) == 21
    assert "a.txt runs out" in caplog.text
    for mistake in ("data.mix=[a.txt]", "data.mix=[{path:a,weigth:1}]", "data.mix=[{path:a,weight:0}]"):
        with pytest.raises(UserError, match=r"data\.mix"):
            compose_command([common[0], mistake])
