"""The public decoder."""

import logging
import operator
import os
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specalign.decoding.defaults import default_repetition_penalty, warn_about_defaults
from specalign.decoding.draft import Proposer
from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import Sampling
from specalign.decoding.shapes import DraftShape
from specalign.drafters.lookup import LookupProposer
from specalign.drafters.stored import StoredDrafter
from specalign.errors import UserError, require
from specalign.evaluation.metrics import Acceptance
from specalign.target.chat import encode_chat
from specalign.target.loading import Placement
from specalign.target.model import LanguageModel
from specalign.target.source import ModelSource

log = logging.getLogger(__name__)

_DEFAULT_SHAPE = DraftShape.chain(3)


@dataclass(frozen=True)
class GenerationResult:
    token_ids: list[int]  # the new tokens, with the stop token if there was one
    text: str  # without special tokens
    finish_reason: str  # "stop" or "length"
    accepted_length: float  # tokens emitted per target pass after the prefill
    acceptance_rate: float | None  # accepted / drafted; None if nothing was drafted
    tokens_per_second: float | None  # prefill excluded; None if the prefill gave the only token


class SpeculativeDecoder:
    """Generates what the target alone would, in fewer of its passes. Make one with `from_pretrained`."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._source = decoder, decoder.target.source
        # A drafter holds the state of one request.
        self._lock = threading.Lock()

    @classmethod
    def from_pretrained(
        cls,
        target: str | os.PathLike[str],
        drafter: str | os.PathLike[str] | None = None,
        draft_shape: int | str | None = None,
        *,
        revision: str | None = None,
        device: str = "auto",
        dtype: str = "auto",
        linear_kernel: str = "auto",
        layer_kernel: str = "auto",
        trust_remote_code: bool = False,
    ) -> "SpeculativeDecoder":
        """Loads a target and a drafter.

        target: a Hub id, a model folder or a PEFT adapter folder.
        drafter: a checkpoint, an export or a published drafter, as a folder or a Hub id; "lookup"; or None for
            plain decoding.
        draft_shape: a chain length or "tree:NODESxDEPTH". None takes the shape that evaluation chose for an
            export, and otherwise a chain of three.
        """
        shape = None if draft_shape is None else DraftShape.parse(draft_shape)
        stored = None if drafter is None or drafter == "lookup" else StoredDrafter.find(os.fspath(drafter))
        source = ModelSource.find(os.fspath(target), revision, trust_remote_code)
        warn_about_defaults(source)
        placement = Placement.choose(
            source, str(device), str(dtype).removeprefix("torch."), linear_kernel, layer_kernel
        )
        if linear_kernel == "auto" and placement.linear.reason:
            log.warning("Linear layers: %s", placement.linear)
        model = LanguageModel.load(source, placement)
        if layer_kernel == "auto" and model.layer_path.reason:
            log.warning("Decoder layers: %s", model.layer_path)
        if drafter is None:
            return cls(Decoder(model))
        proposer: Proposer = stored.load(model) if stored else LookupProposer(model)
        if shape and shape.depth > proposer.max_depth:
            log.warning("This drafter reaches %d tokens ahead, so %s is cut to that.", proposer.max_depth, shape)
        chosen = stored.manifest.get("draft_shape") if stored else None
        return cls(Decoder(model, proposer, shape or (DraftShape.parse(chosen) if chosen else _DEFAULT_SHAPE)))

    @property
    def draft_shape(self) -> str:
        """The shape in use, such as "chain:3"; "none" for plain decoding."""
        return str(self._decoder.shape)

    @property
    def kernel_path(self) -> dict[str, str]:
        """The kernels in use for `linear`, `layers` and `verify`, each with the reason if it is not the fastest."""
        return dict(self._decoder.kernel_path)

    def generate(
        self,
        prompt: str | Sequence[int] | Sequence[Mapping[str, Any]],
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        *,
        stop_token_ids: Collection[int] | None = None,
        repetition_penalty: float | None = None,
    ) -> GenerationResult:
        """Answers one user turn, a list of chat messages, or token ids, which are used as they are.

        The stop tokens and the repetition penalty default to the model's own. An answer also ends at the context.
        """
        require(
            isinstance(max_new_tokens, int) and max_new_tokens >= 1,
            f"max_new_tokens must be a whole number of 1 or more, not {max_new_tokens}.",
        )
        if repetition_penalty is None:
            repetition_penalty = default_repetition_penalty(self._source)
        sampling = Sampling(temperature, top_k, top_p, repetition_penalty)
        stop_ids = self._source.stop_ids if stop_token_ids is None else set(stop_token_ids)
        with self._lock:
            decoded = self._decoder.decode(self._encode(prompt), max_new_tokens, sampling, stop_ids, seed)
        acceptance = Acceptance.of(decoded.rounds)
        return GenerationResult(
            token_ids=decoded.token_ids,
            text=self._source.tokenizer.decode(decoded.token_ids, skip_special_tokens=True),
            finish_reason=decoded.finish_reason,
            accepted_length=acceptance.accepted_length,
            acceptance_rate=acceptance.acceptance_rate,
            tokens_per_second=(len(decoded.token_ids) - 1) / decoded.decode_seconds if decoded.rounds else None,
        )

    def _encode(self, prompt: Any) -> list[int]:
        target = self._decoder.target
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        try:
            if len(prompt) and all(isinstance(message, Mapping) for message in prompt):
                prompt = encode_chat(self._source.tokenizer, prompt)
            token_ids = [operator.index(token) for token in prompt]
        except TypeError as error:
            raise UserError("A prompt is a string, a list of chat messages, or a flat list of token ids.") from error
        require(token_ids, "The prompt is empty.")
        require(
            all(0 <= token < len(target.embedding_weight) for token in token_ids),
            f"The prompt has token ids outside the target's vocabulary of {len(target.embedding_weight)}.",
        )
        require(
            len(token_ids) < target.context_length,
            f"The prompt has {len(token_ids)} tokens, and the target's context is {target.context_length}. Shorten it.",
        )
        return token_ids
