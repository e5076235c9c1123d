"""Tokenises a chat with the target's template, as the prompt that the target reads and the answer that it would write.

An answer is never searched for in the rendered text. It is what the template adds to the prompt, so the loss mask
starts at the prompt's length. A `UserError` from this module is the reason for skipping the row.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from specalign.data.readers.messages import Message
from specalign.data.rendering import RenderedPrompt, render_answer, render_prompt
from specalign.target.chat import through_first_stop, tokenize_chat
from specalign.utils.digests import digest
from specalign.utils.errors import require

# No tokenizer averages this many, so a longer text can be refused without being tokenised.
_MAX_CHARACTERS_PER_TOKEN = 256


@dataclass(frozen=True)
class EncodedChat:
    """Holds the token ids of a prompt, and of its answer if that is kept."""

    prompt_ids: list[int]
    key: str  # `Prompt.key`
    answer_ids: list[int] | None
    warnings: list[str]


@dataclass(frozen=True)
class PromptEncoder:
    """Tokenises chats for one target."""

    tokenizer: Any
    context: int  # the target's context length, in tokens
    stop_ids: Collection[int] = ()
    thinking: bool | None = None  # None leaves it to the template

    def encode(self, messages: list[Message], tools: list[Any] | None, answer: Message | None) -> EncodedChat:
        """Tokenises the prompt, and the data set's own `answer` if one is given."""
        prompt = render_prompt(self.tokenizer, messages, tools, self.thinking)
        prompt_ids = self._tokenize_prompt(prompt.text)
        key = self._prompt_key(prompt, prompt_ids)

        warnings = []
        if prompt.has_merged_system_turn:
            warnings.append("the template takes no system turn, so that opens the first user turn")
        if any(name not in prompt.text for name in _tool_names(prompt.messages, tools)):
            warnings.append("the target's template leaves out its tools or tool calls")

        answer_ids = self._encode_answer(prompt, prompt_ids, answer) if answer else None
        return EncodedChat(prompt_ids, key, answer_ids, warnings)

    def fingerprint(self) -> str:
        """Returns a digest that changes whenever the tokens of some chat might."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        definition = backend.to_str() if backend else self.tokenizer.get_vocab()
        template = [self.tokenizer.chat_template, str(self.tokenizer.special_tokens_map), self.thinking]
        return digest([definition, template, self.context, sorted(self.stop_ids)])

    @property
    def _max_characters(self) -> int:
        return _MAX_CHARACTERS_PER_TOKEN * self.context

    def _tokenize_prompt(self, text: str) -> list[int]:
        too_long = f"the prompt fills the target's context of {self.context} tokens; shorten it"
        require(len(text) < self._max_characters, too_long)

        prompt_ids = tokenize_chat(self.tokenizer, text)
        require(prompt_ids, "the prompt has no tokens")
        require(len(prompt_ids) < self.context, too_long)
        return prompt_ids

    def _prompt_key(self, prompt: RenderedPrompt, prompt_ids: list[int]) -> str:
        """Returns a digest of the prompt's tokens that stays the same if the template writes today's date."""
        if "strftime_now" not in str(self.tokenizer.chat_template):
            return digest(prompt_ids)
        return digest(tokenize_chat(self.tokenizer, prompt.with_fixed_date()))

    def _encode_answer(self, prompt: RenderedPrompt, prompt_ids: list[int], answer: Message) -> list[int]:
        """Returns the answer's ids through its first stop token. The target never writes what a template adds after."""
        text = render_answer(prompt, answer)[: self._max_characters]
        require(all(name in text for name in _tool_names([answer], tools=None)), "the template cannot write tool calls")

        # Tokenised alone, the answer may get a leading space. Tokenised with the prompt, it may merge into the prompt.
        joint_ids = tokenize_chat(self.tokenizer, prompt.text + text)
        if joint_ids[: len(prompt_ids)] == prompt_ids:
            answer_ids = joint_ids[len(prompt_ids) :]
        else:
            answer_ids = self.tokenizer(text, add_special_tokens=False)["input_ids"]

        # Without a template, nothing has ended the turn.
        if not self.tokenizer.chat_template and self.stop_ids:
            answer_ids.append(min(self.stop_ids))
        return through_first_stop(answer_ids, self.stop_ids)[: self.context - len(prompt_ids)]


def _tool_names(messages: list[Message], tools: list[Any] | None) -> list[str]:
    """Returns the names of the functions that `tools` defines or `messages` call."""
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    functions = [entry["function"] for entry in [*(tools or ()), *calls]]
    return [str(function.get("name", "")) for function in functions if isinstance(function, dict)]
