"""Checks the prompts that the target writes for itself."""

import json

import pytest
import runs
import tiny

from specalign import UserError
from specalign.data.corpus import Corpus
from specalign.data.near_duplicates import NearDuplicateFilter
from specalign.data.tokenization import PromptEncoder
from specalign.data.user_turn import OpenUserTurn
from specalign.generation import synthetic
from specalign.target.chat import encode_chat

TRAINING = ["methods=[medusa]", "train.max_steps=2", "eval.max_new_tokens=4", "eval.shapes=[]"]
MISTRAL = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)


@pytest.fixture(autouse=True)
def _short_prompts(monkeypatch):
    monkeypatch.setattr(synthetic, "MAX_PROMPT_TOKENS", 16)
    monkeypatch.setattr(synthetic, "_MIN_ROUND_SIZE", 4)


@pytest.fixture
def settings(tmp_path):
    target = tiny.make_model(tmp_path / "target", tokenizer=tiny.make_ascii_tokenizer(), sharpness=1)
    return [f"run_dir={tmp_path}/run", f"target.model={target}", "generate.max_new_tokens=4"]


@pytest.fixture
def requests(monkeypatch):
    """Collects the text of each open user turn that the target continues."""
    texts = []
    complete = synthetic.complete

    def recording(run, sent, layer_ids):
        texts.extend(run.source.tokenizer.decode(request.prompt) for request in sent)
        return complete(run, sent, layer_ids)

    monkeypatch.setattr(synthetic, "complete", recording)
    return texts


def written(run):
    files = sorted((run / "corpus").glob("synthetic-*.jsonl"))
    return [json.loads(line)["messages"][0]["content"] for file in files for line in file.read_text().splitlines()]


def test_a_model_alone_is_enough_and_the_report_and_the_card_say_so(settings, tmp_path, requests, capsys):
    run = tmp_path / "run"
    tiny.command(*settings, *TRAINING, "data.synthetic_rows=8", "data.describe=tax law")

    assert all("about tax law" in text and text.endswith("<|im_start|>user\n") for text in requests)
    assert len(set(written(run))) == Corpus(run / "corpus").manifest.num_rows == 8
    assert runs.report(run)["data"]["synthetic_rows"] == 8
    for text in (
        capsys.readouterr().out,
        *((run / file).read_text() for file in ("report.html", "export/medusa/README.md")),
    ):
        assert "the target wrote them all for itself" in text

    first = written(run)
    tiny.command(*settings, "stage=generate", "data.synthetic_rows=11")
    assert written(run)[:8] == first and len(set(written(run))) == 11
    with pytest.raises(UserError, match=r"data.describe: was tax law, now cooking"):
        tiny.command(*settings, "stage=generate", "data.describe=cooking")


def test_given_prompts_steer_and_judge_but_held_out_ones_do_not_steer(settings, tmp_path, requests):
    data = tmp_path / "given.txt"
    data.write_text("".join(f"Topic {letter}.\n" for letter in "ABCDEFGHI"))
    tiny.command(*settings, "stage=generate", f"data.path={data}", "data.synthetic_rows=30")

    corpus = Corpus(tmp_path / "run/corpus")
    letters = {
        split: ["ABCDEFGHI"[i] for i in corpus.examples(split).row_ids() if i < 9] for split in corpus.manifest.splits
    }
    assert {split: counts.rows for split, counts in corpus.manifest.splits.items()} == {
        "test": 3,
        "train": 33,
        "validation": 3,
    }
    assert len(letters["test"]) == len(letters["validation"]) == 3
    assert {letter for letter in "ABCDEFGHI" if f"Topic {letter}." in "".join(requests)} == set(letters["train"])


def test_given_prompts_that_come_later_become_the_judge(settings, tmp_path):
    tiny.command(*settings, "stage=generate", "data.synthetic_rows=6")
    tiny.command(*settings, *TRAINING, f"data.path={tiny.write_prompts(tmp_path / 'given.jsonl', 6)}")
    assert {prompt["category"] for prompt in runs.report(tmp_path / "run")["prompts"]} <= {"a", "b"}


def test_two_examples_only_steer(settings, tmp_path, requests):
    data = tiny.write_prompts(tmp_path / "given.jsonl", 2)
    for _ in range(2):
        tiny.command(*settings, "stage=generate", f"data.path={data}", "data.synthetic_rows=4")
    assert Corpus(tmp_path / "run/corpus").manifest.num_rows == 4
    assert all("- Question 0" in text and "- Question 1?" in text for text in requests)


def test_writing_resumes_after_its_last_round(settings, tmp_path, monkeypatch, requests):
    monkeypatch.setattr(synthetic, "_MAX_ROUND_SIZE", 4)
    command = [*settings, "stage=generate", "data.synthetic_rows=10"]
    tiny.command(*command, f"run_dir={tmp_path}/unbroken")
    num_unbroken = len(requests)

    complete = synthetic.complete
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(synthetic, "complete", lambda *given: 1 / (len(requests) < num_unbroken + 8) and complete(*given))
        tiny.command(*command)
    tiny.command(*command)
    assert written(tmp_path / "run") == written(tmp_path / "unbroken") and len(requests) == 2 * num_unbroken


def test_a_target_that_repeats_itself_is_reported(settings, monkeypatch):
    monkeypatch.setattr(synthetic, "complete", lambda run, sent, _: [[70, 71, tiny.EOS]] * len(sent))
    with pytest.raises(UserError, match="only empty or repeated prompts"):
        tiny.command(*settings, "stage=generate", "data.synthetic_rows=5")


def test_a_target_without_a_template_is_refused_before_any_work(tmp_path):
    target = tiny.make_model(tmp_path / "base", tokenizer=tiny.make_tokenizer(template=None))
    with pytest.raises(UserError, match="no chat template"):
        tiny.command(f"run_dir={tmp_path}/run", f"target.model={target}", "data.describe=anything")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("template", "opening", "ending"), [(tiny.CHATML, "user\n", "<|im_end|>"), (MISTRAL, "[INST]", " [/INST] No")]
)
def test_the_user_turn_of_a_template(template, opening, ending):
    tokenizer = tiny.make_tokenizer(template)
    turn = OpenUserTurn(PromptEncoder(tokenizer, context=256, stop_ids=[tiny.EOS]), "target")

    def ids(text):
        return tokenizer(text, add_special_tokens=False)["input_ids"]

    assert tokenizer.decode(turn.prompt_ids(None, [])).endswith(opening)
    assert turn.written_text(ids(f" Why? Say{ending}")) == "Why? Say"
    assert turn.written_text(ids("It is 3.5 m. How lo")) == "It is 3.5 m."

    chat = [{"role": role, "content": text} for role, text in [("user", "A"), ("assistant", "B"), ("user", "And C?")]]
    assert turn.last_user_text(encode_chat(tokenizer, chat)) == "And C?"


def test_near_duplicates_are_dropped_and_other_prompts_are_not():
    known = NearDuplicateFilter()
    first = "Can you give me a detailed plan for a solo trip of two weeks through the north of Japan in the autumn?"
    chinese = "请帮我写一封给房东的邮件说明厨房的水管已经漏了三天需要尽快修理"
    assert known.add_if_new(first) and known.add_if_new(chinese)
    for repeat in (first.upper(), first.replace("autumn", "spring"), f"{chinese}谢谢", "", "?!"):
        assert not known.add_if_new(repeat)

    bundled = [json.loads(line) for line in (runs.ROOT / "data/prompts.jsonl").read_text().splitlines()]
    assert sum(known.add_if_new(str(list(row.values())[-1])) for row in bundled) >= 0.95 * len(bundled)
