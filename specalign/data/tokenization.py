"""Tokenises a chat with the target's template, as the prompt that the target reads and the answer that it would write.

An answer is never searched for in the rendered text. It is what the template adds to the prompt, so the loss mask
starts at the prompt's length. A `UserError` from this module is the reason for skipping the row.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from specalign.data.conversation import Conversation
from specalign.data.misreadings import end_of_prompt, looks_templated, user_turn_warnings
from specalign.data.readers.apis.completions import RawPrompt
from specalign.data.readers.messages import Message
from specalign.data.rendering import RenderedPrompt, render_answer, render_prompt
from specalign.target.chat import cut_beyond, through_first_stop, tokenize_chat, tokenize_raw
from specalign.target.template_switches import has_switch, require_unreserved
from specalign.utils.digests import digest
from specalign.utils.errors import require

_NUM_CHARACTERS_BEFORE_A_TURN = 100  # in which the token that ends the turn before is looked for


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
    switches: dict[str, Any] = field(default_factory=dict)  # for the template; a row's own win
    num_embeddings: int | None = None  # a tokenizer may have more tokens than this
    section: str = "data"  # of the config, for the remedy in a warning

    def encode(self, conversation: Conversation) -> EncodedChat:
        """Tokenises the prompt, and the data set's own answer if the conversation has one."""
        if conversation.raw_prompt is None:
            encoded = self._encode_chat(conversation)
        else:
            encoded = self._encode_raw(conversation.raw_prompt, conversation.answer)

        for token_ids in filter(None, [encoded.prompt_ids, encoded.answer_ids]):
            is_embedded = min(token_ids) >= 0 and (self.num_embeddings is None or max(token_ids) < self.num_embeddings)
            require(is_embedded, f"it has a token beyond the target's embedding of {self.num_embeddings} rows")
        return encoded

    def fingerprint(self) -> str:
        """Returns a digest that changes whenever the tokens of some chat might."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        definition = backend.to_str() if backend else self.tokenizer.get_vocab()
        template = [self.tokenizer.chat_template, str(self.tokenizer.special_tokens_map), self.switches]
        return digest([definition, template, self.context, sorted(self.stop_ids), self.num_embeddings])

    def _encode_chat(self, conversation: Conversation) -> EncodedChat:
        own_switches = conversation.template_kwargs or {}
        require_unreserved(own_switches, "chat_template_kwargs")
        prompt = render_prompt(self.tokenizer, conversation.messages, conversation.tools, self.switches | own_switches)
        prompt_ids = self._fitting(tokenize_chat(self.tokenizer, self._uncut(prompt.text)))
        key = self._prompt_key(prompt, prompt_ids)

        last_turn = conversation.messages[-1]
        warnings = []
        if last_turn["role"] == "user":
            warnings += user_turn_warnings(last_turn["content"], self._end_of_prompt, self.section)
        if prompt.has_merged_system_turn:
            warnings.append("the template takes no system turn, so that opens the first user turn")
        if any(name not in prompt.text for name in _tool_names(prompt.messages, prompt.tools)):
            warnings.append("the target's template leaves out its tools or tool calls")
        if own_switches and not any(self._has_switch(name, prompt.switches) for name in own_switches):
            warnings.append(f"the target's template has none of its switches, such as {min(own_switches)[:40]}")

        answer_ids = self._encode_answer(prompt, prompt_ids, conversation.answer) if conversation.answer else None
        return EncodedChat(prompt_ids, key, answer_ids, warnings)

    def _encode_raw(self, prompt: RawPrompt, answer: Message | None) -> EncodedChat:
        prompt_ids = self._fitting(
            tokenize_raw(self.tokenizer, self._uncut(prompt)) if isinstance(prompt, str) else prompt
        )
        text = prompt if isinstance(prompt, str) else ""

        warnings = []
        if text and self.tokenizer.chat_template and not looks_templated(text, self._end_of_prompt):
            remedy = f"{self.section}.apply_template=true makes it a user's turn"
            warnings.append(f"the prompt is used as it is, with no chat template; {remedy}")

        answer_ids = None
        if answer:
            answer_ids = self._continuation_ids(text, prompt_ids, answer["content"], tokenize_raw)
            answer_ids = self._through_stop(prompt_ids, [*answer_ids, *self._default_stop()])
        return EncodedChat(prompt_ids, digest(prompt_ids), answer_ids, warnings)

    @cached_property
    def _end_of_prompt(self) -> str:
        return end_of_prompt(self.tokenizer)

    @cached_property
    def _known_switches(self) -> dict[str, bool]:
        return {}

    def _has_switch(self, name: str, switches: dict[str, Any]) -> bool:
        if name not in self._known_switches:
            self._known_switches[name] = has_switch(self.tokenizer, name, switches)
        return self._known_switches[name]

    def _uncut(self, text: str) -> str:
        require(
            cut_beyond(self.tokenizer, text, self.context) == text,
            f"the prompt has more characters than fit the target's context of {self.context} tokens; shorten it",
        )
        return text

    def _fitting(self, prompt_ids: list[int]) -> list[int]:
        require(prompt_ids, "the prompt has no tokens")
        require(
            len(prompt_ids) < self.context,
            f"the prompt fills the target's context of {self.context} tokens; shorten it",
        )
        return prompt_ids

    def _prompt_key(self, prompt: RenderedPrompt, prompt_ids: list[int]) -> str:
        """Returns a digest of the prompt's tokens that stays the same if the template writes today's date."""
        if "strftime_now" not in str(self.tokenizer.chat_template):
            return digest(prompt_ids)
        return digest(tokenize_chat(self.tokenizer, prompt.with_fixed_date()))

    def _encode_answer(self, prompt: RenderedPrompt, prompt_ids: list[int], answer: Message) -> list[int]:
        """Returns the answer's ids through its first stop token. The target never writes what a template adds after."""
        text = render_answer(prompt, answer)
        require(all(name in text for name in _tool_names([answer], tools=None)), "the template cannot write tool calls")

        answer_ids = self._continuation_ids(prompt.text, prompt_ids, text, tokenize_chat)
        if set(self.stop_ids).isdisjoint(answer_ids):
            answer_ids += self._stop_that_opens_next_turn(prompt, answer) or self._default_stop()
        return self._through_stop(prompt_ids, answer_ids)

    def _continuation_ids(
        self, prompt: str, prompt_ids: list[int], text: str, tokenize: Callable[[Any, str], list[int]]
    ) -> list[int]:
        text = cut_beyond(self.tokenizer, text, self.context)
        # Tokenised alone, the answer may get a leading space. Tokenised with the prompt, it may merge into the prompt.
        joint_ids = tokenize(self.tokenizer, prompt + text)
        if joint_ids[: len(prompt_ids)] == prompt_ids:
            return joint_ids[len(prompt_ids) :]
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def _stop_that_opens_next_turn(self, prompt: RenderedPrompt, answer: Message) -> list[int]:
        """GLM's template ends no turn. The model stops by writing the next turn's role, which is a stop token."""
        ending = prompt.up_to_next_turn(answer)[-_NUM_CHARACTERS_BEFORE_A_TURN:]
        token_ids = self.tokenizer(ending, add_special_tokens=False)["input_ids"]
        return [token for token in token_ids if token in self.stop_ids][-1:]

    def _default_stop(self) -> list[int]:
        if self.tokenizer.chat_template and self.tokenizer.eos_token_id in self.stop_ids:
            return [self.tokenizer.eos_token_id]
        return sorted(self.stop_ids)[:1]

    def _through_stop(self, prompt_ids: list[int], answer_ids: list[int]) -> list[int]:
        return through_first_stop(answer_ids, self.stop_ids)[: self.context - len(prompt_ids)]


def _tool_names(messages: list[Message], tools: list[Any] | None) -> list[str]:
    """Returns the names of the functions that `tools` defines or `messages` call."""
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    functions = [entry["function"] for entry in [*(tools or ()), *calls]]
    return [str(function.get("name", "")) for function in functions if isinstance(function, dict)]
