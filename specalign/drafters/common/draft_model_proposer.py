"""Classic speculative decoding: a small language model drafts a chain, token by token."""

import copy
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from specalign.decoding.draft import ChainBuilder, Draft, DraftRequest, ExpansionPolicy, Proposer
from specalign.decoding.sampling import Sampler
from specalign.decoding.shapes import DraftShape
from specalign.target.cache import KVCache
from specalign.target.hidden_states import HiddenStates
from specalign.target.pool import Line, Pool, PoolLine, StepInput, prefill, read_all
from specalign.target.runner import NO_POSITIONS, ModelRunner


class DraftModelProposer(Proposer):
    """Drafts with a language model that has a KV cache of its own."""

    def __init__(self, draft: ModelRunner) -> None:
        self.draft = draft
        # Sequences that share a forward pass are kept apart by a tree mask.
        self.batches_drafts = draft.tree_unsupported_reason is None
        self.cost_key = (draft.config.to_dict(), draft.placement.linear, draft.layer_path)

        self._cache: Line = draft.request_cache
        self._num_committed = 0  # the sequence's length at the last draft; no rollback removes these tokens
        self._draft_pools: WeakKeyDictionary[Pool, Pool] = WeakKeyDictionary()  # one for each pool of the target

    def start(self, prompt: list[int], hidden_states: HiddenStates, sampler: Sampler) -> None:
        self._sampler = sampler
        self._cache.clear()
        if len(prompt) < self.draft.context_length:
            prefill(self.draft, prompt, self._cache, aux_layer_ids=(), logits_at=NO_POSITIONS)

    def propose(
        self,
        sequence: list[int],
        hidden_states: HiddenStates,
        shape: DraftShape,
        expansion_policy: ExpansionPolicy | None = None,
    ) -> Draft:
        call = DraftRequest(self, sequence, hidden_states, shape, expansion_policy)
        return self.propose_all([call])[0]

    def propose_all(self, calls: Sequence[DraftRequest]) -> list[Draft]:
        """Drafts for all sequences in shared forward passes. A sequence leaves the batch when its chain is complete."""
        chains = []
        inputs = []
        for call in calls:
            fork = call.proposer
            assert isinstance(fork, DraftModelProposer)
            length = len(call.sequence)

            # The cache still holds the last draft. Its tokens before the anchor are those that the target accepted.
            fork._cache.keep(min(fork._cache.length, length - 1))
            fork._num_committed = length
            uncached_tokens = self.draft.tensor(call.sequence[fork._cache.length :])

            anchor = uncached_tokens[-1:]
            depth = min(call.shape.depth, self.draft.context_length - length)
            chains.append(ChainBuilder(anchor, fork._sampler, depth, call.expansion_policy))
            inputs.append(StepInput(uncached_tokens, fork._cache))

        while True:
            active = [index for index, chain in enumerate(chains) if chain.is_open]
            if not active:
                return [chain.draft() for chain in chains]

            outputs = read_all(self.draft, [inputs[index] for index in active], last_only=True)
            for index, output in zip(active, outputs, strict=True):
                chains[index].add(output.logits[0])
                inputs[index] = StepInput(chains[index].tokens[-1], inputs[index].line)

    def rollback(self, num_accepted: int) -> None:
        self._cache.keep(min(self._cache.length, self._num_committed + num_accepted))

    def finish(self) -> None:
        self._cache.keep(0)

    def fork(self, line: PoolLine) -> Proposer:
        fork = copy.copy(self)
        if self.batches_drafts:
            draft_pool = self._draft_pools.setdefault(line.pool, Pool())
            fork._cache = PoolLine(draft_pool)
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
        sequence: list[int],
        hidden_states: HiddenStates,
        shape: DraftShape,
        expansion_policy: ExpansionPolicy | None = None,
    ) -> Draft:
        length = len(sequence)
        depth = max(0, min(shape.depth, self._draft.context_length - length))
        draft_tokens = self._predictions[length : length + depth]

        # The text ends at its stop token, but a real draft would still have its full depth.
        padding = [0] * (depth - len(draft_tokens))
        return Draft.chain(self._draft.tensor(sequence[-1:] + draft_tokens + padding))
