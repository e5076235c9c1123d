"""Reads logged requests: each API's form, each wrapper, and each way of storing them. All rows are model-written."""

import csv
import json
import re

import datasets
import pytest
import tiny
from xopen import xopen

from specalign import UserError
from specalign.data.prompts import read_prompts
from specalign.data.settings import DatasetSpec, DataSource
from specalign.data.tokenization import PromptEncoder

# It writes every field that a real template may read, so that any difference between two forms shows.
TEMPLATE = (
    "{{ bos_token }}{{ reasoning_effort }}{% if enable_thinking is false %}QUIET{% endif %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}{{ m.tool_call_id }}\n"
    "{{ m.reasoning_content }}{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOKENIZER = tiny.make_tokenizer(TEMPLATE)

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "forecast", "description": "Gives the weather.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"city": "Málaga"}
SYSTEM = {"role": "system", "content": "Be kind."}
QUESTION = {"role": "user", "content": "Will it rain?"}
ANSWER = {"role": "assistant", "content": "No, it stays dry."}


def chat_turns(arguments):
    call = {"id": "c7", "type": "function", "function": {"name": "forecast", "arguments": arguments}}
    return [
        SYSTEM,
        QUESTION,
        {"role": "assistant", "content": "One moment.", "reasoning_content": "Ask.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c7", "content": "Sunny"},
    ]


def text_blocks(text, block_type="text"):
    return [{"type": block_type, "text": text}]


def template_text(messages, tools=None, **switches):
    return TOKENIZER.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False, **switches)


EXPECTED = template_text(chat_turns(ARGUMENTS), TOOLS)
CHAT_RESPONSE = {"object": "chat.completion", "choices": [{"message": ANSWER, "finish_reason": "stop"}]}
# Each API's route, request and response.
APIS = {
    "chat": ("/v1/chat/completions", {"messages": chat_turns(json.dumps(ARGUMENTS)), "tools": TOOLS}, CHAT_RESPONSE),
    "anthropic": (
        "/v1/messages",
        {
            "system": text_blocks("x-anthropic-billing-header: 1") + text_blocks("Be ") + text_blocks("kind."),
            "tools": [
                {
                    "input_schema": SCHEMA,
                    "name": "forecast",
                    "description": "Gives the weather.",
                    "cache_control": {"a": 1},
                }
            ],
            "messages": [
                {"role": "user", "content": text_blocks("Will it rain?")},
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "Ask.", "signature": "x"},
                        {"type": "redacted_thinking", "data": "x"},
                        *text_blocks("One moment."),
                        {"type": "tool_use", "id": "c7", "name": "forecast", "input": ARGUMENTS},
                    ],
                },
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": "c7", "content": text_blocks("Sunny")}],
                },
            ],
        },
        {"type": "message", "role": "assistant", "content": text_blocks(ANSWER["content"]), "stop_reason": "end_turn"},
    ),
    "responses": (
        "/v1/responses",
        {
            "instructions": "Be kind.",
            "tools": [{"type": "function", **FUNCTION}],
            "text": {"format": {"type": "text"}},
            "input": [
                {"type": "message", "role": "user", "content": text_blocks("Will it rain?", "input_text")},
                {"type": "reasoning", "summary": text_blocks("Ask.", "summary_text")},
                {"type": "message", "role": "assistant", "content": text_blocks("One moment.", "output_text")},
                {"type": "function_call", "call_id": "c7", "name": "forecast", "arguments": json.dumps(ARGUMENTS)},
                {"type": "function_call_output", "call_id": "c7", "output": "Sunny"},
            ],
        },
        {"object": "response", "output": [ANSWER | {"content": text_blocks(ANSWER["content"], "output_text")}]},
    ),
    "completions": (
        "/v1/completions",
        {"prompt": EXPECTED, "max_tokens": 9},
        {"object": "text_completion", "choices": [{"text": ANSWER["content"], "finish_reason": "stop"}]},
    ),
}


def litellm(url, request, response):
    prompt_key = next(key for key in ("messages", "input", "prompt") if key in request)
    return {
        "call_type": "atext_completion" if prompt_key == "prompt" else "acompletion",
        "messages": request[prompt_key],
        "model_parameters": {key: value for key, value in request.items() if key != prompt_key},
        "response": response,
    }


WRAPPERS = {
    "bare": lambda url, request, response: request | {"response": response},
    "batch": lambda url, request, response: {
        "custom_id": "1",
        "method": "POST",
        "url": url,
        "body": request,
        "response": {"status_code": 200, "body": response},
    },
    "anthropic batch": lambda url, request, response: {"custom_id": "1", "params": request, "response": response},
    "object": lambda url, request, response: {"message": "served", "request": request, "response": response},
    "string": lambda url, request, response: {
        "user": "u1",
        "sent": json.dumps(request),
        "output": json.dumps(response),
    },
    "nested": lambda url, request, response: {"log": {"http": {"body": json.dumps(request)}, "response": response}},
    "litellm": litellm,
    "litellm spend log": lambda url, request, response: {
        "messages": {},
        "proxy_server_request": request,
        "response": response,
    },
    "langfuse": lambda url, request, response: {"type": "GENERATION", "input": request, "output": response},
    "langfuse string": lambda url, request, response: {
        "modelParameters": "{}",
        "input": json.dumps(json.dumps(request)),
        "output": json.dumps(response),
    },
}


def write_json_lines(path, rows):
    with xopen(path, "w", encoding="utf-8", threads=0) as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        for row in rows:
            writer.writerow({key: value if isinstance(value, str) else json.dumps(value) for key, value in row.items()})
    return path


def read(path, switches=(), keeps_answers=True, **options):
    """Returns the text of each prompt, with that of its kept answer."""
    spec = DatasetSpec((DataSource(str(path), **options),), keeps_answers=keeps_answers)
    prompts = read_prompts(spec, PromptEncoder(TOKENIZER, 999, {tiny.EOS}, dict(switches), tiny.NUM_TOKENS))
    return [(TOKENIZER.decode(p.token_ids), p.answer_ids and TOKENIZER.decode(p.answer_ids)) for p in prompts]


@pytest.fixture
def read_row(tmp_path):
    return lambda row, **options: read(write_json_lines(tmp_path / "log.jsonl", [row, row]), **options)[0]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("api", APIS)
def test_one_conversation_has_the_same_tokens_in_every_form(read_row, api, wrapper, caplog):
    url, request, response = APIS[api]
    row = WRAPPERS[wrapper](url, {"model": "m", **request}, response)
    assert read_row(row) == (EXPECTED, "No, it stays dry.<|im_end|>")
    assert read_row(row, keeps_answers=False) == (EXPECTED, None)
    assert "2 x " not in caplog.text


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("wrapper", ["object", "string", "litellm"])
def test_a_table_or_a_zstd_file_gives_the_same(tmp_path, api, wrapper):
    url, request, response = APIS[api]
    rows = [WRAPPERS[wrapper](url, {"model": "m", **request}, response)] * 2
    column = {"object": "request", "string": "sent", "litellm": None}[wrapper]
    expected = [(EXPECTED, "No, it stays dry.<|im_end|>")] * 2

    assert read(write_csv(tmp_path / "log.csv", rows), column=column) == expected
    (tmp_path / "logs").mkdir()
    write_json_lines(tmp_path / "logs" / "log.jsonl.zst", rows)
    assert read(tmp_path / "logs", column=column) == expected


def test_the_fence_around_a_pasted_table_is_no_prompt(tmp_path):
    (tmp_path / "log.csv").write_text("```csv\nprompt,id\nWill it rain?,1\nWill it rain?,2\n```\n")
    assert read(tmp_path / "log.csv") == [(template_text([QUESTION]), None)] * 2


def test_a_zstd_file_that_is_cut_short_is_refused(tmp_path):
    path = write_json_lines(tmp_path / "log.jsonl.zst", [{"prompt": str(number)} for number in range(99)])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match="damaged or cut short"):
        read(path)


def test_a_saved_data_set_does_not_mix_the_keys_of_its_rows(tmp_path):
    other_tools = [{"type": "function", "function": {"name": "now", "parameters": {"properties": {"zone": {"a": 1}}}}}]
    rows = [APIS["chat"][1], {"messages": [QUESTION], "tools": other_tools}]
    expected = [(EXPECTED, None), (template_text([QUESTION], other_tools), None)]
    dataset = datasets.Dataset.from_list(rows)
    dataset.with_format("numpy", columns=["tools"]).save_to_disk(tmp_path / "one")
    datasets.DatasetDict({"a": dataset.select([0]), "b": dataset}).save_to_disk(tmp_path / "two")
    assert read(tmp_path / "one") == read(tmp_path / "two", split="b") == expected

    with pytest.raises(UserError, match=r"splits a, b\. Name one with data\.split"):
        read(tmp_path / "two")
    next((tmp_path / "one").glob("*.arrow")).unlink()
    with pytest.raises(UserError, match="cannot be read"):
        read(tmp_path / "one")


@pytest.mark.parametrize(
    ("row", "messages", "tools"),
    [
        ({"model": "m", "instructions": "Be kind.", "input": "Will it rain?"}, [SYSTEM, QUESTION], None),
        ({"model": "m", "instruction": "Will it rain?", "input": ""}, [QUESTION], None),
        ({"model": "m", "prompt": "Will it rain?", "winner": 1}, [QUESTION], None),
        ({"model": "m", "input": "Will it rain?", "metadata": {"model": "x", "prompt": "v2"}}, [QUESTION], None),
        ({"model": "m", "prompt": "Will it rain?", "system": "Be kind.", "max_tokens": 5}, [SYSTEM, QUESTION], None),
        ({"model": "m", "input": "Will it rain?", "conversation": "conv_1", "messages": ""}, [QUESTION], None),
        ({"model": "m", "input": {"input": "Will it rain?", "instructions": "Be kind."}}, [SYSTEM, QUESTION], None),
        ({"messages": [QUESTION], "sent": {"messages": [QUESTION], "tools": TOOLS}}, [QUESTION], TOOLS),
        ({"prompt": "Will it rain?", "sent": {"messages": [SYSTEM, QUESTION]}}, [SYSTEM, QUESTION], None),
        ({"input": [QUESTION, {"role": "tool", "content": TOOLS[0]}]}, [QUESTION], TOOLS),
        ({"prompt": "Will it rain?", "image": "python:3.11", "video": "NULL"}, [QUESTION], None),
        ({"input": json.dumps([SYSTEM, QUESTION])}, [SYSTEM, QUESTION], None),
        ({"messages": [json.dumps(SYSTEM), json.dumps(QUESTION)]}, [SYSTEM, QUESTION], None),
        ({"question": [[QUESTION], [QUESTION]], "function": [FUNCTION]}, [QUESTION], TOOLS),
        ({"prompt": "Will it rain?", "function": "def f(): ...", "images": []}, [QUESTION], None),
        ({"messages": [{"role": "user", "content": [{"type": "text", "value": "Will it rain?"}]}]}, [QUESTION], None),
        ({"messages": [ANSWER, QUESTION], "system": "Be kind."}, [SYSTEM, ANSWER, QUESTION], None),
        ({"messages": [QUESTION], "tools": [{"type": "web_search"}, FUNCTION]}, [QUESTION], TOOLS),
    ],
)
def test_other_layouts(read_row, row, messages, tools):
    assert read_row(row) == (template_text(messages, tools), None)


@pytest.mark.parametrize(
    ("response", "kept", "warning"),
    [
        ("Dry.", "Dry.", None),
        (json.dumps(ANSWER), ANSWER["content"], None),
        ('{"role": "pilot", "text": "x"}', '{"role": "pilot", "text": "x"}', None),
        (json.dumps(text_blocks("Dry.")), "Dry.", None),
        (json.dumps({"status": 200, "body": json.dumps(CHAT_RESPONSE)}), ANSWER["content"], None),
        ('{"text": "2+2?", "choices": ["3", "4"]}', '{"text": "2+2?", "choices": ["3", "4"]}', None),
        ('[{"role": "CEO"}]', '[{"role": "CEO"}]', None),
        ("ModelResponse(id='x', choices=[])", None, "not valid JSON"),
        ('{"rain": false}', '{"rain": false}', None),
        ({"choices": [{"message": ANSWER, "finish_reason": "length"}]}, None, "was cut off"),
        (APIS["anthropic"][2] | {"stop_reason": "max_tokens"}, None, "was cut off"),
        (json.dumps({"error": {"message": "busy"}}), None, "is an error"),
        ('data: {"choices": []}', None, "a stream of events"),
        (json.dumps(CHAT_RESPONSE)[:-30], None, "not valid JSON"),
        ({"rain": False}, None, "no known form"),
    ],
)
def test_a_logged_answer_is_kept_or_the_target_writes_one(read_row, response, kept, warning, caplog):
    assert read_row({"messages": [QUESTION], "response": response})[1] == (kept and f"{kept}<|im_end|>")
    assert ("so the target writes" in caplog.text) == bool(warning)
    assert (warning or "") in caplog.text


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "low"),
        ({"reasoning_effort": "high"}, "high"),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, "highQUIET"),
        ({"model_parameters": {"extra_body": {"chat_template_kwargs": {"reasoning_effort": "max"}}}}, "max"),
        ({"reasoning": {"effort": "none"}}, "noneQUIET"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "highQUIET"),
    ],
)
def test_a_rows_switches_win(read_row, fields, expected):
    prompt, _ = read_row({"messages": [QUESTION], **fields}, switches={"reasoning_effort": "low"})
    assert prompt.startswith(f"<s>{expected}<|im_start|>")


def test_a_prefill_is_the_start_of_the_kept_answer(read_row):
    request = {"max_tokens": 9, "messages": [QUESTION, {"role": "assistant", "content": "Well. "}]}
    assert read_row(request | {"response": APIS["anthropic"][2]})[1] == "Well. No, it stays dry.<|im_end|>"


def test_a_request_beside_another_prompt_gets_a_warning(read_row, caplog):
    read_row({"query": "version=2", "sent": {"messages": [QUESTION]}})
    assert "sent holds a request, which is not read; name it with data.column" in caplog.text


def test_a_completions_prompt_takes_no_template(tmp_path, read_row, caplog):
    request = {"model": "m", "prompt": "Once upon"}
    assert read_row(request) == ("<s>Once upon", None)
    assert "data.apply_template=true" in caplog.text
    assert read_row(request, apply_template=True)[0] == template_text([{"role": "user", "content": "Once upon"}])
    assert read_row({"time": 1, "request": request}) == ("<s>Once upon", None)
    assert read_row({"text": EXPECTED}, apply_template=False) == (EXPECTED, None)

    rows = [request | {"prompt": prompt} for prompt in (["a", "b"], TOKENIZER.encode("c"), [tiny.NUM_TOKENS], [-1])]
    assert [prompt for prompt, _ in read(write_json_lines(tmp_path / "log.jsonl", rows))] == ["<s>a", "<s>b", "<s>c"]
    assert "2 x it has a token beyond" in caplog.text


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": [QUESTION], "images": ["0.jpg"]}, "it has images"),
        ({"question": "What is it?", "audio": {"path": "a.wav"}}, "it has audio"),
        ({"messages": [QUESTION | {"images": ["AAAA"]}]}, "it has images"),
        ({"messages": [QUESTION], "chat_template_kwargs": {"chat_template": "x"}}, "not a switch"),
        ({"messages": [QUESTION, ANSWER], "continue_final_message": True}, "continues a turn"),
        ({"method": "POST", "url": "/v1/embeddings", "body": {"model": "m", "input": "a"}}, "embeddings"),
        ({"input": [QUESTION, {"type": "item_reference", "id": "1"}]}, "item_reference"),
        ({"a": {"messages": [QUESTION]}, "b": {"messages": [SYSTEM, QUESTION]}}, r"several requests.*data\.column"),
    ],
)
def test_what_cannot_be_read_is_skipped_with_its_reason(read_row, row, reason):
    with pytest.raises(UserError, match=reason):
        read_row(row)


@pytest.mark.parametrize(
    "line",
    [
        "INFO 03-04 09:00:01 [logger.py:40] Received request 1: prompt: 'Hi', params: SamplingParams(n=1)",
        "\x1b[1;36m(APIServer pid=7)\x1b[0;0m INFO 03-04 09:00:01 [async_llm.py:1] Added request 1.",
        'INFO:     127.0.0.1:5 - "POST /v1/completions HTTP/1.1" 200 OK',
        "[2026-03-04 09:00:01 TP0] Prefill batch. #new-seq: 1",
    ],
)
def test_a_servers_log_is_refused(tmp_path, line):
    (tmp_path / "server.txt").write_text(f"{line}\n" * 3)
    with pytest.raises(UserError, match="a server's log"):
        read(tmp_path / "server.txt")


@pytest.mark.parametrize(
    ("prompt", "remedy"),
    [
        ('{"q": "Why?", "id": 1}', "looks like JSON.*data.column"),
        ('{"messages": [{"role": "user", "cont', "looks like JSON"),
        ("2026-03-04 09:00:01,5 INFO got a request", "line of a log"),
        (template_text([QUESTION]), "data.apply_template=false"),
        ("[INST] Why? [/INST]", "data.apply_template=false"),
        ("What does {x} mean in INFO 09:00:01?", None),
    ],
)
def test_a_prompt_that_looks_misread_gets_a_warning(tmp_path, prompt, remedy, caplog):
    read(write_json_lines(tmp_path / "data.jsonl", [{"prompt": prompt}]))
    assert re.search(remedy, caplog.text) if remedy else "worth knowing" not in caplog.text
