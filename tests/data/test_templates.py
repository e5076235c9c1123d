"""Tests template switches, and templates and tokenizers that are unlike ChatML's."""

import json
import shutil

import pytest
import tiny
from test_conversations import QWEN3, assistant, prompts_and_answers, user, write

from specalign import SpeculativeDecoder, UserError
from specalign.data.corpus import Corpus
from specalign.data.prompts import read_prompts
from specalign.data.settings import DatasetSpec, DataSource
from specalign.data.tokenization import PromptEncoder
from specalign.target.source import ModelSource

# No turn has an end token, and every answer has tags.
GLM = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}"
    "{{ '\n<think>' ~ m.reasoning_content ~ '</think>\n' ~ m.content }}"
    "{{ m.tool_calls[0].function.name if m.tool_calls }}"
    "{% else %}{{ '\n' ~ m.content }}{% endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|>"
    "{{ '\n<think></think>' if enable_thinking is false }}{% endif %}"
)
DEEPSEEK = tiny.CHATML.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name + ' ' + c.function.arguments }}{% endfor %}",
)
# It has the word "thinking", but its only switch is the effort.
GPT_OSS = "{{ reasoning_effort | default('medium') }}{{ tools | tojson if tools }}" + tiny.CHATML.replace(
    "{{ m.content }}", "{{ '(' ~ m.thinking ~ ')' if m.thinking }}{{ m.content }}"
)
CALL = {"function": {"name": "add", "arguments": '{"to": "é"}'}}


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("gpt_oss"), tokenizer=tiny.make_tokenizer(GPT_OSS))


@pytest.mark.parametrize(
    ("answer", "switches", "supervised"),
    [
        (assistant("0", reasoning_content="Add."), {}, "\n<think>Add.</think>\n0<|user|>"),
        (assistant("<think>Add.</think>\n0"), {}, "\n<think>Add.</think>\n0<|user|>"),
        (assistant("0"), {}, "\n<think></think>\n0<|user|>"),
        (assistant("0", reasoning_content="Add."), {"enable_thinking": False}, "\n0<|user|>"),
        (assistant("", tool_calls=[CALL]), {}, "\n<think></think>\nadd<|tool|>"),
    ],
)
def test_a_turn_with_no_end_token_stops_at_the_next_role(tmp_path, answer, switches, supervised):
    tokenizer = tiny.make_tokenizer(GLM)
    tokenizer.add_tokens(["<|user|>", "<|tool|>", "<|assistant|>"], special_tokens=True)
    stop_ids = {tiny.EOS, *tokenizer.convert_tokens_to_ids(["<|user|>", "<|tool|>"])}
    spec = DatasetSpec((DataSource(str(write(tmp_path, {"messages": [user("1-1?"), answer]}))),), keeps_answers=True)
    (prompt,) = read_prompts(spec, PromptEncoder(tokenizer, 999, stop_ids, switches))
    assert tokenizer.decode(prompt.answer_ids) == supervised


def test_arguments_become_json_for_a_template_that_joins_them(tmp_path):
    chat = [user("a"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "b"}, assistant("c")]
    (_, call), (prompt, _) = prompts_and_answers(tmp_path, DEEPSEEK, {"messages": chat})
    assert call == 'add {"to": "é"}<|im_end|>'
    assert call in prompt


def test_reasoning_reaches_a_template_that_reads_it_as_thinking(tmp_path):
    ((_, answer),) = prompts_and_answers(tmp_path, GPT_OSS, {"messages": [user("a"), assistant("b", reasoning="hm")]})
    assert answer == "(hm)b<|im_end|>"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.thinking=false", "no switch for thinking"),
        ("data.template_kwargs={efort:high}", "efort, in data.template_kwargs, does not change"),
        ("data.template_kwargs={tokenize:true}", "not a switch"),
    ],
)
def test_a_switch_that_the_template_lacks_is_refused(gpt_oss, tmp_path, setting, message):
    with pytest.raises(UserError, match=message):
        tiny.command(f"run_dir={tmp_path}", f"target.model={gpt_oss}", "stage=plan", setting)


def test_switches_are_shown_remembered_and_part_of_the_corpus(gpt_oss, tmp_path, caplog):
    data = write(tmp_path, *({"prompt": f"{letter}\x1b"} for letter in "abcde"))
    common = [f"run_dir={tmp_path}/run", f"target.model={gpt_oss}", f"data.path={data}", "generate.max_new_tokens=1"]
    shown = "as the target reads it:\n  | high<s><|im_start|>user\n  | a\\x1b<|im_end|>\n  | <|im_start|>assistant\n"
    for stage in ("plan", "generate"):
        caplog.clear()
        tiny.command(*common, f"stage={stage}", "data.template_kwargs={reasoning_effort: high}")
        assert shown in caplog.text
    example = Corpus(tmp_path / "run/corpus").examples("train")[0]
    assert tiny.make_tokenizer().decode(example.prompt_ids).startswith("high")

    tiny.command(common[0], "stage=generate")
    assert "reusing the corpus" in caplog.text
    for other in ("data.template_kwargs={}", "data.template_kwargs.reasoning_effort=medium"):
        with pytest.raises(UserError, match=r"data\.template_kwargs: was \{'reasoning_effort': 'high'\}"):
            tiny.command(common[0], "stage=generate", other)


def test_a_rows_switch_that_does_nothing_gets_a_warning(tmp_path, caplog):
    prompts_and_answers(tmp_path, QWEN3, {"messages": [user("a")], "reasoning_effort": "none"})
    assert "none of its switches" not in caplog.text
    prompts_and_answers(tmp_path, tiny.CHATML, {"messages": [user("a")], "reasoning_effort": "none"})
    assert "none of its switches" in caplog.text


def test_the_decoder_takes_tools_and_switches(gpt_oss):
    decoder = SpeculativeDecoder.from_pretrained(gpt_oss, "lookup", 2, device="cpu")
    tools = [{"type": "function", "function": {"name": "add"}}]
    token_ids = tiny.make_tokenizer(GPT_OSS).apply_chat_template(
        [user("Hi")], tools, add_generation_prompt=True, return_dict=False, reasoning_effort="low"
    )
    expected = decoder.generate(token_ids, 12)
    options = {"tools": tools, "template_kwargs": {"reasoning_effort": "low"}}
    assert decoder.generate("Hi", 12, **options).token_ids == expected.token_ids != decoder.generate("Hi", 12).token_ids
    assert "".join(decoder.stream("Hi", 12, **options)) == expected.text

    with pytest.raises(UserError, match="no switch for thinking"):
        decoder.generate("Hi", thinking=False)
    with pytest.raises(UserError, match="Token ids take no chat template"):
        decoder.generate(token_ids, **options)


def test_a_template_in_its_own_json_file_is_used(gpt_oss, tmp_path):
    folder = shutil.copytree(gpt_oss, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": GLM}))
    assert ModelSource.find(str(folder)).tokenizer.chat_template == GLM


def test_a_row_with_a_token_beyond_the_embedding_is_skipped(tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<extra>"])
    model = tiny.make_model(tmp_path / "model", tokenizer=tokenizer)
    data = write(tmp_path, *"abcd", "e <extra>")
    tiny.command(
        f"run_dir={tmp_path}/run",
        f"target.model={model}",
        f"data.path={data}",
        "stage=generate",
        "generate.max_new_tokens=1",
    )
    (skipped,) = Corpus(tmp_path / "run/corpus").manifest.reading.skipped
    assert skipped.places == ["line 5"]
    assert "beyond the target's embedding" in skipped.reason


def test_a_short_context_of_the_draft_is_named(zoo, tmp_path):
    draft = tiny.make_model(tmp_path / "draft", num_hidden_layers=1, max_position_embeddings=32)
    data = write(tmp_path, *(letter * 40 for letter in "cdefg"))
    settings = [
        f"target.model={zoo.folder('llama')}",
        f"draft.model={draft}",
        f"data.path={data}",
        "generate.max_new_tokens=2",
    ]
    with pytest.raises(UserError, match=r"within 32 tokens\. The limit is the context of the draft"):
        tiny.command(f"run_dir={tmp_path}/run", "stage=distill", *settings)


def test_a_huge_prompt_never_reaches_the_tokenizer_whole(tmp_path, monkeypatch):
    model = tiny.make_model(tmp_path / "model", max_position_embeddings=1 << 17, num_hidden_layers=1)
    decoder = SpeculativeDecoder.from_pretrained(model, device="cpu")
    tokenizer = tiny.make_tokenizer()
    lengths = []
    tokenise = type(tokenizer).__call__

    def record(self, text, **options):
        lengths.append(len(text))
        return tokenise(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", record)
    prompt = "word " * 1_600_000
    with pytest.raises(UserError, match=r"8,000,0\d\d characters"):
        decoder.generate(prompt)
    with pytest.raises(UserError, match="more characters than fit"):
        read_prompts(DatasetSpec.of(str(write(tmp_path, {"prompt": prompt}))), PromptEncoder(tokenizer, 1 << 17))
    assert 0 < sum(lengths) < 400_000
