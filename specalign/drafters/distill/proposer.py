"""A language model drafts a chain, token by token."""

import logging
from dataclasses import replace
from pathlib import Path

from specalign.decoding.draft import Draft, Proposer
from specalign.decoding.sampling import Sampler
from specalign.decoding.shapes import DraftShape
from specalign.drafters.distill.alignment import Alignment
from specalign.drafters.distill.export import merged_model
from specalign.drafters.distill.model import BASE_FILE
from specalign.drafters.portable import require_filled
from specalign.drafters.stored import MANIFEST
from specalign.kernels.int8 import INT8_KEY
from specalign.target.derived import round_if_marked
from specalign.target.loading import resize_vocabulary
from specalign.target.model import NONE, Features, LanguageModel
from specalign.target.source import ModelSource

log = logging.getLogger(__name__)


class DraftModelProposer(Proposer):
    def __init__(self, draft: LanguageModel) -> None:
        self.draft = draft

    def start(self, prompt: list[int], features: Features, sampler: Sampler) -> None:
        self._cache, self._sampler = self.draft.request_cache, sampler
        self._cache.clear()
        if len(prompt) < self.draft.context_length:
            self.draft(self.draft.tensor(prompt)[None], self._cache, logits_at=NONE)

    def propose(self, sequence: list[int], features: Features, shape: DraftShape) -> Draft:
        # The cache holds the last draft. Up to the anchor, that is what the target accepted.
        self._cache.keep(min(self._cache.length, len(sequence) - 1))
        unread = self.draft.tensor(sequence[self._cache.length :])
        anchor, steps = unread[-1:], []
        for _ in range(min(shape.depth, self.draft.context_length - len(sequence))):
            logits = self.draft.read(unread, self._cache, last_only=True).logits[0]
            steps.append(self._sampler.draft_token(logits))
            unread = steps[-1][0]
        return Draft.from_steps(anchor, steps)

    def for_replay(self, text: list[int]) -> Proposer:
        return _Foresight(self.draft, text)


class _Foresight(Proposer):
    """Until its first miss a draft has read the true tokens, so one pass over them gives every guess that counts."""

    def __init__(self, draft: LanguageModel, text: list[int]) -> None:
        self._draft, self._text = draft, text[: draft.context_length]

    def start(self, prompt: list[int], features: Features, sampler: Sampler) -> None:
        self._guesses = list(prompt)
        if len(prompt) < len(self._text):
            tokens = self._draft.tensor(self._text[:-1])[None]
            self._guesses += self._draft(tokens, logits_at=slice(len(prompt) - 1, None)).logits[0].argmax(-1).tolist()

    def propose(self, sequence: list[int], features: Features, shape: DraftShape) -> Draft:
        depth = max(0, min(shape.depth, self._draft.context_length - len(sequence)))
        guesses = self._guesses[len(sequence) : len(sequence) + depth]
        # Past a stop token there is nothing to guess, but the live draft is as deep as ever.
        return Draft.chain(self._draft.tensor(sequence[-1:] + guesses + [0] * (depth - len(guesses))))


def load(folder: Path, target: LanguageModel) -> DraftModelProposer:
    placement, trusted = target.placement, target.source.trust_remote_code
    if (folder / BASE_FILE).exists():
        model, source = merged_model(folder, trusted)
        alignment = Alignment.between(target.source, source, target.vocab_size)
        if model.get_output_embeddings().out_features != target.vocab_size:
            resize_vocabulary(model, target.vocab_size, alignment.num_known)
        # Only the parameters are cast: rotary frequencies must stay fp32.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(placement.dtype)
        model.to(placement.device)
    else:
        source = ModelSource.find(str(folder), trust_remote_code=trusted)
        alignment, is_export = Alignment.between(target.source, source, target.vocab_size), (folder / MANIFEST).exists()
        model = alignment.load(source, target.device, placement.dtype, is_strict=is_export)
        # Some models keep a norm's weight as its distance from one.
        require_filled(((name, weight) for name, weight in model.named_parameters() if weight.ndim > 1), folder)
        round_if_marked(model)
    if getattr(model.config, INT8_KEY, False):
        placement = replace(placement, linear=replace(placement.linear, takes_int8=True))
        if placement.linear.name != "native":
            log.warning("%s is no faster for fitting 8 bits: only the native CPU kernel reads them.", source.name)
    draft = LanguageModel.for_inference(model, source, placement)
    if draft.layer_path.name == "stock" != target.layer_path.name:
        log.warning("Decoder layers of %s: %s.", source.name, draft.layer_path)
    return DraftModelProposer(draft)
