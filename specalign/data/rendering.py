"""Renders a prompt with the target's chat template, and a kept answer as the text that the target would have written.

A `UserError` from this module is the reason for skipping the row.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from specalign.data.readers.messages import Message
from specalign.target.chat import render_chat
from specalign.utils.errors import UserError, require

_OPEN = "<think>"
_CLOSE = "</think>"
# A prompt may end with the opening tag, or with an empty pair of tags that switches reasoning off.
_TAGS_AT_END = re.compile(rf"{_OPEN}(?P<whitespace>\s*)(?P<close>{_CLOSE}\s*)?\Z")
_EMPTY_TAGS_AT_START = re.compile(rf"\A(?P<whitespace>\s*){_OPEN}\s*{_CLOSE}\s*")
_PARTIAL_TAG_AT_END = re.compile(r"<[^>]*\Z")
_NEXT_TURN = "the next turn's text"


@dataclass(frozen=True)
class RenderedPrompt:
    """Holds a prompt's text, and all that is needed to render it again with an answer."""

    text: str
    tokenizer: Any
    messages: list[Message]  # in the form that the template accepted
    tools: list[Any] | None
    switches: dict[str, Any]
    has_merged_system_turn: bool

    def with_fixed_date(self) -> str:
        """Renders the prompt with a constant in place of today's date."""
        return render_chat(self.tokenizer, self.messages, self.tools, self.switches, stop_clock=True)

    def as_finished_chat(self, answer: Message | None) -> str:
        """Renders the messages, followed by `answer` if it is given, with no generation prompt."""
        messages = self.messages if answer is None else [*self.messages, answer]
        return render_chat(self.tokenizer, messages, self.tools, self.switches, is_finished=True)

    def up_to_next_turn(self, answer: Message) -> str:
        """Renders the chat up to the text of the turn after `answer`, or returns "" if the template refuses."""
        next_turn = {"role": "tool" if answer.get("tool_calls") else "user", "content": _NEXT_TURN}
        with suppress(UserError):
            text = render_chat(self.tokenizer, [*self.messages, answer, next_turn], self.tools, self.switches)
            return text.rpartition(_NEXT_TURN)[0]
        return ""


class _SplitAnswer(NamedTuple):
    """Holds the two parts of a thinking model's answer."""

    reasoning: str  # from after the opening tag through the closing tag and the whitespace that follows; may be empty
    content: str


def render_prompt(
    tokenizer: Any, messages: list[Message], tools: list[Any] | None, switches: dict[str, Any]
) -> RenderedPrompt:
    """Renders the messages. A developer or system turn that the template does not accept is converted first."""
    if "developer" not in str(tokenizer.chat_template):
        messages = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in messages]

    has_merged_system_turn = False
    try:
        text = render_chat(tokenizer, messages, tools, switches)
    except UserError:
        if [turn["role"] for turn in messages[:2]] != ["system", "user"]:
            raise
        messages = _merge_system_turn(messages)
        has_merged_system_turn = True
        text = render_chat(tokenizer, messages, tools, switches)
    return RenderedPrompt(text, tokenizer, messages, tools, switches, has_merged_system_turn)


def _merge_system_turn(messages: list[Message]) -> list[Message]:
    """Moves the system prompt to the start of the first user turn."""
    system_turn, user_turn, *later_turns = messages
    merged_turn = user_turn | {"content": f"{system_turn['content']}\n\n{user_turn['content']}"}
    return [merged_turn, *later_turns]


def render_answer(prompt: RenderedPrompt, answer: Message) -> str:
    """Returns the text that the target would have written after the prompt, to give this answer.

    A thinking model's template drops, adds or moves the reasoning tags in a finished turn. So the answer is rendered
    without its reasoning, which is then put back to fit the tags that the prompt ends with.
    """
    prompt_tags = _TAGS_AT_END.search(prompt.text)
    prompt_opens_reasoning = prompt_tags is not None and not prompt_tags["close"]
    reasoning, content = _split_reasoning(answer, str(prompt.tokenizer.chat_template), prompt_opens_reasoning)
    require(content.strip() or answer.get("tool_calls"), "the kept answer is empty")

    if (continuation := _as_continuation(prompt, answer, has_tags=bool(reasoning))) is not None:
        return continuation

    answer_without_reasoning = answer | {"content": content}
    answer_without_reasoning.pop("reasoning_content", None)
    finished_chat = prompt.as_finished_chat(answer_without_reasoning)
    if prompt_tags and not prompt_opens_reasoning and finished_chat.startswith(prompt.text):
        return finished_chat[len(prompt.text) :]

    prefix = prompt.text[: prompt_tags.start()] if prompt_tags else prompt.text
    if not finished_chat.startswith(prefix):
        prefix = _prefix_before_other_tags(prompt, finished_chat)
    rendered_content = finished_chat[len(prefix) :]
    before_tags = ""
    if empty_tags := _EMPTY_TAGS_AT_START.match(rendered_content):
        before_tags = empty_tags["whitespace"]
        rendered_content = rendered_content[empty_tags.end() :]

    if prompt_tags is None:
        return f"{before_tags}{_OPEN}{reasoning}{rendered_content}" if reasoning else rendered_content
    if not prompt_opens_reasoning:
        return rendered_content  # the prompt has closed the tags, and so asks for no reasoning

    # The prompt has opened the tags, so the answer must close them even if it has no reasoning.
    reasoning = reasoning.removeprefix(prompt_tags["whitespace"]) or f"\n{_CLOSE}\n\n"
    return reasoning + rendered_content


def _as_continuation(prompt: RenderedPrompt, answer: Message, has_tags: bool) -> str | None:
    """Returns what the template adds to the prompt for this answer, if it keeps both the prompt and the reasoning."""
    reasoning = answer.get("reasoning_content", "").strip()
    # Reasoning inside the content stays as the model wrote it, where a template would rewrite its whitespace.
    if has_tags and _CLOSE in answer["content"]:
        return None

    if reasoning:
        with suppress(UserError):
            # Templates differ in the key that they read.
            finished_chat = prompt.as_finished_chat(answer | {"reasoning": reasoning, "thinking": reasoning})
            if finished_chat.startswith(prompt.text) and reasoning in finished_chat[len(prompt.text) :]:
                continuation = finished_chat[len(prompt.text) :]
                if not has_tags or _CLOSE in continuation:
                    return continuation
    if has_tags:
        return None

    finished_chat = prompt.as_finished_chat(answer)
    return finished_chat[len(prompt.text) :] if finished_chat.startswith(prompt.text) else None


def _prefix_before_other_tags(prompt: RenderedPrompt, finished_chat: str) -> str:
    """Returns the prompt without the tags at its end that a finished turn lacks, such as Gemma 4's empty channel."""
    shared = os.path.commonprefix([prompt.text, finished_chat])  # noqa: RUF071  (these are not paths)
    prefix = _PARTIAL_TAG_AT_END.sub("", shared)

    differs_at_a_tag = prompt.text[len(prefix) :].startswith("<")
    require(
        differs_at_a_tag and prefix.startswith(prompt.as_finished_chat(answer=None)),
        "the template writes a finished turn otherwise than it prompts for one",
    )
    return prefix


def _split_reasoning(answer: Message, template: str, prompt_opens_reasoning: bool) -> _SplitAnswer:
    """Separates the reasoning, which is between tags in the content or in `reasoning_content`, from the rest."""
    content = answer["content"]
    if _CLOSE not in template:
        return _SplitAnswer(reasoning="", content=content)  # to this template, the tags are ordinary text

    has_open = content.lstrip().startswith(_OPEN)
    if _CLOSE not in content:
        require(not has_open, "the kept answer ends inside its reasoning")
        separate_reasoning = answer.get("reasoning_content", "").strip()
        reasoning = f"\n{separate_reasoning}\n{_CLOSE}\n\n" if separate_reasoning else ""
        return _SplitAnswer(reasoning, content)

    require(has_open or prompt_opens_reasoning, f"the kept answer has {_CLOSE} without {_OPEN}")
    before_close, _, after_close = content.partition(_CLOSE)
    if has_open:
        before_close = before_close.lstrip().removeprefix(_OPEN)
    content = after_close.lstrip()
    whitespace = after_close[: len(after_close) - len(content)]
    return _SplitAnswer(before_close + _CLOSE + whitespace, content)
