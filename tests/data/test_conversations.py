"""Converting rows to prompts, and kept answers to loss masks.

The templates are small ones that behave as each family's does.
"""

import json

import pytest
import tiny

from specalign import UserError
from specalign.data.corpus import Corpus
from specalign.data.prompts import read_prompts
from specalign.data.settings import DatasetSpec, DataSource
from specalign.data.tokenization import PromptEncoder
from specalign.decoding.request import RequestOutput
from specalign.target.chat import encode_chat
from specalign.target.runner import ModelRunner
from specalign.target.template_switches import checked_switches

END = "<|im_end|>"
# Earlier turns lose their reasoning, the last gets a block even without any, and a switch closes it in the prompt.
QWEN3 = (
    "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content.split('</think>')[-1] }}{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
TEMPLATES = {
    "chatml": tiny.CHATML,
    "llama3": "{{ bos_token }}{% for m in messages %}<h>{{ m.role }}</h>\n\n{{ m.content | trim }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<h>assistant</h>\n\n{% endif %}",
    "gemma": "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}"
    "{% endif %}<turn>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content | trim }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<turn>model\n{% endif %}",
    # The prompt has an empty channel that finished turns lack.
    "gemma4": tiny.CHATML.replace("assistant\n{% endif %}", "assistant\n<|channel>thought\n<channel|>{% endif %}"),
}
# The prompt opens the tag, and a finished turn drops its reasoning.
OPENED = tiny.CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace(
    "assistant\n", "assistant\n<think>\n"
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def write(tmp_path, *rows):
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "data.jsonl"


def prompts_and_answers(tmp_path, template, row, thinking=None):
    """Returns the text of each of the row's prompts, with the text of its kept answer."""
    tokenizer = tiny.make_tokenizer(template)
    source = DataSource(str(write(tmp_path, row)))
    dataset = DatasetSpec((source,), every_turn=True, keeps_answers=True)
    prompts = read_prompts(
        dataset, PromptEncoder(tokenizer, 999, {tiny.EOS}, checked_switches(tokenizer, thinking, {}))
    )
    return [(tokenizer.decode(p.token_ids), p.answer_ids and tokenizer.decode(p.answer_ids)) for p in prompts]


SYSTEM = {"role": "system", "content": "s"}
CHAT = [SYSTEM, user("a"), assistant("b"), user("c")]
SHAREGPT = [{"from": who, "value": text} for who, text in zip(["system", "Human", "gpt", "human"], "sabc", strict=True)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [*CHAT, assistant("dropped")]}, CHAT),
        (CHAT, CHAT),
        ({"Messages": json.dumps(CHAT), "prompt": "a"}, CHAT),
        ({"messages": repr(CHAT)}, CHAT),
        ({"custom_id": "1", "body": {"messages": CHAT}}, CHAT),
        ({"prompt": CHAT, "completion": [assistant("dropped")]}, CHAT),
        ({"conversations": SHAREGPT}, CHAT),
        ({"system": "s", "conversations": SHAREGPT[1:]}, CHAT),
        ({"system": "s", "history": [["a", "b"]], "instruction": "c", "input": "", "output": "dropped"}, CHAT),
        ({"instruction": "Add.", "input": "1 2"}, [user("Add.\n\n1 2")]),
        ({"instructions": "s", "input": CHAT[1:]}, CHAT),
        ({"system": [{"type": "text", "text": "s"}], "prompt": json.dumps(CHAT[1:])}, CHAT),
        ({"question": "Who?", "context": ["a", "b"], "messages": []}, [user("Who?\n\na\nb")]),
        ({"turns": ["a", "later"]}, [user("a")]),
        ({"question": 42, "answer": "dropped"}, [user("42")]),
        ({"prompt": "  def f():\n", "text": "other"}, [user("  def f():\n")]),
        ({"messages": [user([{"type": "text", "text": "a"}, {"type": "input_text", "text": "b"}])]}, [user("a\nb")]),
    ],
)
def test_the_usual_layouts_need_no_settings(tmp_path, row, expected):
    first, second = tiny.conversations(write(tmp_path, row, row))
    assert first.messages == second.messages == expected and first.answer is None


@pytest.mark.parametrize("template", [*TEMPLATES.values(), None], ids=[*TEMPLATES, "none"])
def test_a_prompt_has_exactly_one_bos(template):
    ids = encode_chat(tiny.make_tokenizer(template), [user("Hi")])
    assert ids[0] == tiny.BOS and ids.count(tiny.BOS) == 1


@pytest.mark.parametrize("template", [*TEMPLATES.values(), QWEN3, OPENED], ids=[*TEMPLATES, "qwen3", "opened"])
def test_only_a_written_answer_is_supervised_and_its_ids_are_kept(tmp_path, monkeypatch, template):
    """The answer repeats text of the prompt, and spells "ab" with two tokens where the tokenizer would use one."""
    tokenizer = tiny.make_tokenizer(template)
    answer = [*tokenizer.convert_tokens_to_ids(list("OK</think>ab")), tiny.EOS]
    assert len(tokenizer.encode("OKab", add_special_tokens=False)) == 3
    output = RequestOutput(answer, "stop", rounds=[], prefill_seconds=0, decode_seconds=0)
    monkeypatch.setattr(
        "specalign.generation.answering.generate_plain", lambda _, requests, *rest: enumerate([output] * len(requests))
    )
    chats = [[user(f"Say OK {index}"), assistant("old")] for index in range(3)]
    data = write(tmp_path, *chats)
    model = tiny.make_model(tmp_path / "model", tokenizer=tokenizer)
    tiny.command("stage=generate", f"run_dir={tmp_path}/run", f"target.model={model}", f"data.path={data}")
    (example,) = Corpus(tmp_path / "run" / "corpus").examples("train")
    prompt = tokenizer.apply_chat_template(chats[example.row_id][:1], add_generation_prompt=True, return_dict=False)
    assert example.input_ids == prompt + answer
    assert example.loss_mask == [0] * len(prompt) + [1] * len(answer)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_kept_answer_is_supervised_through_its_end_of_turn(tmp_path, name):
    chat = [user("Say OK"), assistant("OK"), user("Again"), assistant("OK!")]
    tokenizer = tiny.make_tokenizer(TEMPLATES[name])
    rows = prompts_and_answers(tmp_path, TEMPLATES[name], {"messages": chat})
    prompts = [tokenizer.apply_chat_template(chat[:end], add_generation_prompt=True, tokenize=False) for end in (1, 3)]
    assert rows == list(zip(prompts, [f"OK{END}", f"OK!{END}"], strict=True))


@pytest.mark.parametrize(
    ("template", "thinking", "answer", "supervised"),
    [
        (QWEN3, None, assistant("4", reasoning_content="2+2"), "<think>\n2+2\n</think>\n\n4"),
        (QWEN3, True, assistant("<think>2+2</think> 4"), "<think>2+2</think> 4"),
        (QWEN3, None, assistant([{"type": "thinking", "thinking": "hm"}, "4"]), "<think>\nhm\n</think>\n\n4"),
        (QWEN3, None, assistant("4"), "<think>\n\n</think>\n\n4"),
        (QWEN3, False, assistant("4", reasoning_content="2+2"), "4"),
        (QWEN3, False, assistant("4"), "4"),
        (OPENED, None, assistant("2+2=4</think>4"), "2+2=4</think>4"),
        (OPENED, None, assistant("<think>\n2+2</think>4"), "2+2</think>4"),
        (OPENED, None, assistant("4", reasoning="2+2"), "2+2\n</think>\n\n4"),
        (OPENED, None, assistant("4"), "\n</think>\n\n4"),
    ],
    ids=lambda value: {QWEN3: "qwen3", OPENED: "opened"}.get(value) if isinstance(value, str) else None,
)
def test_each_turn_of_a_thinking_model_has_one_pair_of_tags(tmp_path, template, thinking, answer, supervised):
    rows = prompts_and_answers(
        tmp_path, template, {"messages": [user("2+2?"), answer, user("Sure?"), answer]}, thinking
    )
    assert [written for _, written in rows] == [supervised + END] * 2
    assert [("".join(row).count("<think>"), "".join(row).count("</think>")) for row in rows] == [(1, 1)] * 2


@pytest.mark.parametrize(
    ("text", "reason"), [("<think>\nSo", "ends inside"), ("Close with </think>.", "without <think>")]
)
def test_an_answer_with_one_tag_is_skipped(tmp_path, text, reason):
    with pytest.raises(UserError, match=reason):
        prompts_and_answers(tmp_path, QWEN3, {"messages": [user("a"), assistant(text)]})


def test_a_base_model_reads_plain_text(tmp_path):
    assert prompts_and_answers(tmp_path, None, {"question": "Why?", "answer": "So."}) == [("<s>Why?", f"\n\nSo.{END}")]


def test_a_tool_call_is_supervised_and_its_result_is_not(tmp_path):
    schema = {"name": "look", "parameters": {}}
    function = {"name": "look", "arguments": {"at": 1}}
    call = {"type": "function", "function": function | {"arguments": '{"at": 1}'}}
    turns = [user("a"), assistant(None, tool_calls=[call]), {"role": "tool", "content": "RESULT"}, assistant("b")]
    speakers = ["human", "function_call", "observation", "gpt"]
    values = ["a", json.dumps(function), "RESULT", "b"]
    openai = {"messages": turns, "tools": [{"type": "function", "function": schema}]}
    sharegpt = {"conversations": [{"from": who, "value": value} for who, value in zip(speakers, values, strict=True)]}
    (prompt, written), (later, last) = rows = prompts_and_answers(tmp_path, QWEN3, openai, False)
    assert '"name": "look"' in prompt and written == f"<call>{json.dumps(function)}</call>{END}"
    assert "RESULT" in later and last == f"b{END}"
    assert prompts_and_answers(tmp_path, QWEN3, sharegpt | {"tools": json.dumps([schema])}, False) == rows


def test_what_a_template_cannot_take_is_said(tmp_path, caplog):
    ((prompt, _),) = prompts_and_answers(tmp_path, TEMPLATES["gemma"], {"system": "Be brief.", "prompt": "Why?"})
    assert "Be brief.\n\nWhy?" in prompt and "takes no system turn" in caplog.text
    call = assistant(None, tool_calls=[{"function": {"name": "look", "arguments": "{not JSON"}}])
    rows = prompts_and_answers(
        tmp_path, tiny.CHATML, {"messages": [user("a"), call, {"role": "tool", "content": "b"}, assistant("c")]}
    )
    assert (
        len(rows) == 1 and "cannot write tool calls (line 1)" in caplog.text and "leaves out its tools" in caplog.text
    )


def test_odd_rows_are_counted_by_reason_with_their_lines(zoo, tmp_path, caplog):
    image = user([{"type": "image_url"}])
    good = [[user(f"Fine {index % 4}")] for index in range(5)]
    odd = [[assistant("Hello")], [{"role": "wizard", "content": "x"}], [user("long " * 99)], [image], []]
    data = write(tmp_path, *({"messages": chat} for chat in good + odd))
    data.write_text(data.read_text() + '{"messages": [\n')
    (tmp_path / "eval.txt").write_text("Fine 1\nNew\n")
    settings = [f"target.model={zoo.folder('llama')}", f"data.path={data}", f"eval.path={tmp_path}/eval.txt"]
    tiny.command("stage=generate", f"run_dir={tmp_path}/run", "generate.max_new_tokens=2", *settings)
    reading = Corpus(tmp_path / "run" / "corpus").manifest.reading
    reasons = {entry.places[0]: entry.reason for entry in reading.skipped + reading.noted}
    words = [
        "repeats",
        "no user turn",
        "unknown role wizard",
        "context of 256",
        "image_url",
        "is empty",
        "valid JSON",
    ]
    for line, word in enumerate(words, 5):
        assert word in reasons[f"line {line}"] and f"{reasons[f'line {line}']} (line {line})" in caplog.text
    assert "5 answers hit the length limit" in caplog.text and "1 prompt(s) are in eval.path too" in caplog.text


def test_kept_answers_need_no_target_and_a_conversation_stays_in_one_split(zoo, tmp_path, monkeypatch):
    chats = [[user(f"Hi {index}"), assistant("Yes"), user("And?"), assistant("No")] for index in range(12)]
    settings = [f"run_dir={tmp_path}/run", f"target.model={zoo.folder('llama')}", "data.answers=keep"]
    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "load", lambda *_: pytest.fail("the target was loaded"))
        tiny.command(*settings, "stage=generate", f"data.path={write(tmp_path, *chats)}")
    corpus = Corpus(tmp_path / "run" / "corpus")
    tokenizer = zoo.target("llama").source.tokenizer
    for split in ("train", "validation", "test"):
        answers = [tokenizer.decode(example.input_ids[len(example.prompt_ids) :]) for example in corpus.examples(split)]
        assert answers == [f"Yes{END}", f"No{END}"] * (10 if split == "train" else 1)

    write(tmp_path, *chats, [user("Unanswered")])
    tiny.command(*settings[:1], "stage=eagle", "overwrite=true", "generate.max_new_tokens=5", "train.max_steps=1")
    splits = Corpus(tmp_path / "run" / "corpus").manifest.splits.values()
    assert [sum(getattr(split, key) for split in splits) for key in ("rows", "cut_off")] == [25, 1]


def test_the_thinking_mode_is_recorded_and_another_is_a_warning(zoo, tmp_path, caplog):
    model = tiny.make_model(tmp_path / "model", tokenizer=tiny.make_tokenizer(QWEN3))
    data = write(tmp_path, *"abcde")
    common = [f"run_dir={tmp_path}/run", f"data.path={data}", "stage=generate", "generate.max_new_tokens=1"]
    with pytest.raises(UserError, match="no switch for thinking"):
        tiny.command(*common, f"target.model={zoo.folder('llama')}", "data.thinking=false")
    tiny.command(*common, f"target.model={model}", "data.thinking=false", f"eval.path={data}", "eval.thinking=true")
    assert "a mode that it was not trained in" in caplog.text
    assert (
        tiny.make_tokenizer().decode(Corpus(tmp_path / "run/corpus").examples("train")[0].prompt_ids).endswith("k>\n\n")
    )
    with pytest.raises(UserError, match=r"data\.thinking: was False, now True"):
        tiny.command(*common, "data.thinking=true")
