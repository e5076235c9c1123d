"""A language model drafts a chain, token by token."""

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
    def __init__(self, draft: ModelRunner) -> None:
        self.draft, self.batches_drafts = draft, draft.tree_unsupported_reason is None
        self.cost_key = draft.config.to_dict(), draft.placement.linear, draft.layer_path
        self._line: Line = draft.request_cache
        self._num_sure = 0
        self._pools: WeakKeyDictionary[Pool, Pool] = WeakKeyDictionary()  # its own, for each of the target's

    def start(self, prompt: list[int], hidden_states: HiddenStates, sampler: Sampler) -> None:
        self._sampler = sampler
        self._line.clear()
        if len(prompt) < self.draft.context_length:
            prefill(self.draft, prompt, self._line, (), NO_POSITIONS)

    def propose(
        self,
        sequence: list[int],
        hidden_states: HiddenStates,
        shape: DraftShape,
        expansion_policy: ExpansionPolicy | None = None,
    ) -> Draft:
        return self.propose_all([DraftRequest(self, sequence, hidden_states, shape, expansion_policy)])[0]

    def propose_all(self, calls: Sequence[DraftRequest]) -> list[Draft]:
        """The rows take their steps together, and each leaves when its chain is done."""
        chains, steps = [], []
        for fork, sequence, _, shape, expansion_policy in calls:
            assert isinstance(fork, DraftModelProposer)
            # The cache holds the last draft. Up to the anchor, that is what the target accepted.
            fork._line.keep(min(fork._line.length, len(sequence) - 1))
            unread, fork._num_sure = self.draft.tensor(sequence[fork._line.length :]), len(sequence)
            depth = min(shape.depth, self.draft.context_length - len(sequence))
            chains.append(ChainBuilder(unread[-1:], fork._sampler, depth, expansion_policy))
            steps.append(StepInput(unread, fork._line))
        while rows := [row for row, chain in enumerate(chains) if chain.is_open]:
            for row, output in zip(rows, read_all(self.draft, [steps[row] for row in rows], (), True), strict=True):
                chains[row].add(output.logits[0])
                steps[row] = StepInput(chains[row].tokens[-1], steps[row].line)
        return [chain.draft() for chain in chains]

    def rollback(self, num_accepted: int) -> None:
        self._line.keep(min(self._line.length, self._num_sure + num_accepted))

    def finish(self) -> None:
        self._line.keep(0)

    def fork(self, line: PoolLine) -> Proposer:
        fork = copy.copy(self)
        fork._line = PoolLine(self._pools.setdefault(line.pool, Pool())) if self.batches_drafts else KVCache()
        return fork

    def for_replay(self, text: list[int]) -> Proposer:
        return _Foresight(self.draft, text)


class _Foresight(Proposer):
    """Until its first miss a draft has read the true tokens, so one pass over them gives every guess that counts."""

    def __init__(self, draft: ModelRunner, text: list[int]) -> None:
        self._draft, self._text = draft, text[: draft.context_length]

    def start(self, prompt: list[int], hidden_states: HiddenStates, sampler: Sampler) -> None:
        self._guesses = list(prompt)
        if len(prompt) < len(self._text):
            tokens = self._draft.tensor(self._text[:-1])[None]
            self._guesses += self._draft(tokens, logits_at=slice(len(prompt) - 1, None)).logits[0].argmax(-1).tolist()

    def propose(
        self,
        sequence: list[int],
        hidden_states: HiddenStates,
        shape: DraftShape,
        expansion_policy: ExpansionPolicy | None = None,
    ) -> Draft:
        depth = max(0, min(shape.depth, self._draft.context_length - len(sequence)))
        guesses = self._guesses[len(sequence) : len(sequence) + depth]
        # Past a stop token there is nothing to guess, but the live draft is as deep as ever.
        return Draft.chain(self._draft.tensor(sequence[-1:] + guesses + [0] * (depth - len(guesses))))
