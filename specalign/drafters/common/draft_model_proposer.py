"""Classic speculative decoding: a small language model drafts a chain, token by token."""

import copy
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from specalign.decoding.chain_builder import ChainBuilder
from specalign.decoding.draft import Draft
from specalign.decoding.proposer import DraftRequest, ExpansionPolicy, Proposer
from specalign.decoding.sampling import Sampler
from specalign.decoding.shapes import DraftShape
from specalign.target.cache import KVCache
from specalign.target.hidden_states import HiddenStates
from specalign.target.model_output import NO_POSITIONS
from specalign.target.packed_cache import (
    PackedCache,
    PackedCacheView,
    SequenceCache,
    StepInput,
    forward_sequences,
    prefill,
)
from specalign.target.runner import ModelRunner


class DraftModelProposer(Proposer):
    """Drafts with a language model that has a KV cache of its own."""

    def __init__(self, draft: ModelRunner) -> None:
        self.draft = draft
        # Sequences that share a forward pass are kept apart by a tree mask.
        self.batches_drafts = draft.tree_unsupported_reason is None
        self.cost_key = (draft.config.to_dict(), draft.placement.linear, draft.layer_path)

        self._cache: SequenceCache = draft.request_cache
        self._num_committed = 0  # the sequence's length at the last draft; no rollback removes these tokens
        # The draft model has one packed cache for each of the target's.
        self._draft_caches: WeakKeyDictionary[PackedCache, PackedCache] = WeakKeyDictionary()

    def start(self, prompt: list[int], hidden_states: HiddenStates, sampler: Sampler) -> None:
        self._sampler = sampler
        self._cache.clear()
        if len(prompt) < self.draft.context_length:
            prefill(self.draft, prompt, self._cache, aux_layer_ids=(), logits_at=NO_POSITIONS)

    def propose(
        self,
        token_ids: list[int],
        hidden_states: HiddenStates,
        shape: DraftShape,
        expansion_policy: ExpansionPolicy | None = None,
    ) -> Draft:
        call = DraftRequest(self, token_ids, hidden_states, shape, expansion_policy)
        return self.propose_all([call])[0]

    def propose_all(self, calls: Sequence[DraftRequest]) -> list[Draft]:
        """Drafts for all sequences in shared forward passes. A sequence leaves the batch when its chain is complete."""
        chains = []
        inputs = []
        for call in calls:
            fork = call.proposer
            assert isinstance(fork, DraftModelProposer)
            length = len(call.token_ids)

            # Keep the entries before the new anchor. Any after that are rejected draft tokens.
            fork._cache.rollback(min(fork._cache.length, length - 1))
            fork._num_committed = length
            uncached_tokens = self.draft.tensor(call.token_ids[fork._cache.length :])

            anchor = uncached_tokens[-1:]
            depth = min(call.shape.depth, self.draft.context_length - length)
            chains.append(ChainBuilder(anchor, fork._sampler, depth, call.expansion_policy))
            inputs.append(StepInput(uncached_tokens, fork._cache))

        while True:
            active = [index for index, chain in enumerate(chains) if chain.is_open]
            if not active:
                return [chain.draft() for chain in chains]

            outputs = forward_sequences(self.draft, [inputs[index] for index in active], last_only=True)
            for index, output in zip(active, outputs, strict=True):
                chains[index].add(output.logits[0])
                inputs[index] = StepInput(chains[index].tokens[-1], inputs[index].kv_cache)

    def rollback(self, num_accepted: int) -> None:
        self._cache.rollback(min(self._cache.length, self._num_committed + num_accepted))

    def finish(self) -> None:
        self._cache.rollback(0)

    def fork(self, kv_cache: PackedCacheView) -> Proposer:
        fork = copy.copy(self)
        if self.batches_drafts:
            draft_cache = self._draft_caches.setdefault(kv_cache.packed_cache, PackedCache())
            fork._cache = PackedCacheView(draft_cache)
        else:
            fork._cache = KVCache()
        return fork

    def for_replay(self, text: list[int]) -> Proposer:
        return _TeacherForcedProposer(self.draft, text)


class _TeacherForcedProposer(Proposer):
    """Reproduces a draft model's greedy acceptance on a known answer, with one forward pass.

    Up to its first wrong token, a draft has read only the true tokens, and what follows that token is rejected anyway.
    So the predictions from one pass over the true text are accepted exactly as the real drafts would be.
    """

    def __init__(self, draft: ModelRunner, text: list[int]) -> None:
        self._draft = draft
        self._text = text[: draft.context_length]

    def start(self, prompt: list[int], hidden_states: HiddenStates, sampler: Sampler) -> None:
        # Indexed by position in the text, so the prompt fills the first places.
        self._predictions = list(prompt)
        if len(prompt) < len(self._text):
            tokens = self._draft.tensor(self._text[:-1])[None]
            logits = self._draft(tokens, logits_at=slice(len(prompt) - 1, None)).logits[0]
            self._predictions += logits.argmax(-1).tolist()

    def propose(
        self,
        token_ids: list[int],
        hidden_states: HiddenStates,
        shape: DraftShape,
        expansion_policy: ExpansionPolicy | None = None,
    ) -> Draft:
        length = len(token_ids)
        depth = max(0, min(shape.depth, self._draft.context_length - length))
        draft_tokens = self._predictions[length : length + depth]

        # The text ends at its stop token, but a real draft would still have its full depth.
        padding = [0] * (depth - len(draft_tokens))
        return Draft.chain(self._draft.tensor(token_ids[-1:] + draft_tokens + padding))
