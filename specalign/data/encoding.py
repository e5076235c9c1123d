"""Messages as the ids that the target reads, and a kept answer as the ids that it would have written.

An answer is never searched for in rendered text. It is what the template adds to the prompt, so the loss mask is the
prompt's length. A `UserError` here is the reason for skipping the row.
"""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from specalign.data.readers.messages import Message
from specalign.target.chat import render_chat, through_first_stop, tokenize_chat
from specalign.utils.errors import UserError, require
from specalign.utils.files import digest

_OPEN, _CLOSE = "<think>", "</think>"
_MAX_CHARACTERS_A_TOKEN = 256  # no tokenizer averages this, so a longer text need not be tokenised to be refused


@dataclass(frozen=True)
class Encoded:
    prompt_ids: list[int]
    key: str
    answer_ids: list[int] | None
    remarks: list[str]


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: Any
    context: int
    stop_ids: Collection[int] = ()
    thinking: bool | None = None  # None leaves it to the template

    def encode(self, messages: list[Message], tools: list[Any] | None, answer: Message | None) -> Encoded:
        messages, text, remarks = self._accepted(messages, tools)
        too_long = f"the prompt fills the target's context of {self.context} tokens; shorten it"
        require(len(text) < _MAX_CHARACTERS_A_TOKEN * self.context, too_long)
        prompt_ids = timeless = tokenize_chat(self.tokenizer, text)
        require(prompt_ids, "the prompt has no tokens")
        require(len(prompt_ids) < self.context, too_long)
        if "strftime_now" in str(self.tokenizer.chat_template):
            timeless = tokenize_chat(self.tokenizer, self._render(messages, tools, stop_clock=True))
        if any(name not in text for name in _tool_names(messages, tools)):
            remarks.append("the target's template leaves out its tools or tool calls")
        answer_ids = None
        if answer:
            written = self._written(messages, tools, answer, text)[: _MAX_CHARACTERS_A_TOKEN * self.context]
            require(
                all(name in written for name in _tool_names([answer], None)), "the template cannot write tool calls"
            )
            answer_ids = self._answer_ids(text, prompt_ids, written)[: self.context - len(prompt_ids)]
        return Encoded(prompt_ids, digest(timeless), answer_ids, remarks)

    def _render(self, messages: list[Message], tools: list[Any] | None, **options: bool) -> str:
        return render_chat(self.tokenizer, messages, tools, self.thinking, **options)

    def _accepted(self, messages: list[Message], tools: list[Any] | None) -> tuple[list[Message], str, list[str]]:
        """The messages in a form that the template takes, their prompt, and what had to be changed."""
        if "developer" not in str(self.tokenizer.chat_template):
            messages = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in messages]
        try:
            return messages, self._render(messages, tools), []
        except UserError:
            if [turn["role"] for turn in messages[:2]] != ["system", "user"]:
                raise
        system, first, *rest = messages
        messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        remark = "the template takes no system turn, so that opens the first user turn"
        return messages, self._render(messages, tools), [remark]

    def _written(self, messages: list[Message], tools: list[Any] | None, answer: Message, prompt: str) -> str:
        """The text that follows `prompt`. Thinking templates drop, add or move the tags when a turn is finished."""
        tags = re.search(rf"{_OPEN}(\s*)({_CLOSE}\s*)?\Z", prompt)
        thought, content = self._split_reasoning(answer, is_opened=bool(tags and not tags[2]))
        bare = answer | {"content": content}
        require(bare["content"].strip() or bare.get("tool_calls"), "the kept answer is empty")
        if not thought:
            finished = self._render([*messages, answer], tools, is_finished=True)
            if finished.startswith(prompt):
                return finished[len(prompt) :]
        bare.pop("reasoning_content", None)
        finished = self._render([*messages, bare], tools, is_finished=True)
        stem = prompt[: tags.start()] if tags else prompt
        if not finished.startswith(stem):
            # The prompt ends in tags of another kind, which a finished turn lacks.
            stem = re.sub(r"<[^>]*\Z", "", os.path.commonprefix([prompt, finished]))  # noqa: RUF071
            require(
                prompt[len(stem) :].startswith("<")
                and stem.startswith(self._render(messages, tools, is_finished=True)),
                "the template writes a finished turn otherwise than it prompts for one",
            )
        rest = re.sub(rf"\A{_OPEN}\s*{_CLOSE}\s*", "", finished[len(stem) :])
        if not tags:
            return f"{_OPEN}{thought}{rest}" if thought else rest
        # A prompt that has closed the tags asks for no reasoning. One that has opened them needs them closed.
        return rest if tags[2] else (thought.removeprefix(tags[1]) or f"\n{_CLOSE}\n\n") + rest

    def _split_reasoning(self, answer: Message, is_opened: bool) -> tuple[str, str]:
        """What follows the opening tag, through the closing one, and the rest. Tags are text to other templates."""
        content = answer["content"]
        if _CLOSE not in str(self.tokenizer.chat_template):
            return "", content
        (before, close, after), opens = content.partition(_CLOSE), content.lstrip().startswith(_OPEN)
        require(close or not opens, "the kept answer ends inside its reasoning")
        require(not close or opens or is_opened, f"the kept answer has {_CLOSE} without {_OPEN}")
        if close:
            reasoning = before.lstrip().removeprefix(_OPEN) if opens else before
            return reasoning + close + after[: len(after) - len(after.lstrip())], after.lstrip()
        reasoning = answer.get("reasoning_content", "").strip()
        return reasoning and f"\n{reasoning}\n{_CLOSE}\n\n", content

    def _answer_ids(self, prompt: str, prompt_ids: list[int], written: str) -> list[int]:
        """Through the token that stops the target. What a template puts after that, the target never writes."""
        # Tokenised alone, a text may get a leading space. Tokenised with the prompt, it may merge into it.
        together = tokenize_chat(self.tokenizer, prompt + written)
        ids = together[len(prompt_ids) :]
        if together[: len(prompt_ids)] != prompt_ids:
            ids = self.tokenizer(written, add_special_tokens=False)["input_ids"]
        if not self.tokenizer.chat_template:
            ids += sorted(self.stop_ids)[:1]
        return through_first_stop(ids, self.stop_ids)


def _tool_names(messages: list[Message], tools: list[Any] | None) -> list[str]:
    functions = [item["function"] for item in [*(tools or ()), *(c for m in messages for c in m.get("tool_calls", ()))]]
    return [str(function.get("name", "")) for function in functions if isinstance(function, dict)]
