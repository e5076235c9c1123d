"""Drafts with no model: what followed the last time the newest tokens appeared."""

from specalign.decoding.draft import Draft, Proposer
from specalign.decoding.sampling import Sampler
from specalign.decoding.shapes import DraftShape
from specalign.target.model import Features, LanguageModel

_NGRAM_SIZES = (3, 2, 1)


class LookupProposer(Proposer):
    def __init__(self, target: LanguageModel) -> None:
        self._tensor = target.tensor

    def start(self, prompt: list[int], features: Features, sampler: Sampler) -> None:
        self._continuations: dict[tuple[int, ...], int] = {}
        self._num_indexed = 0
        self._index(prompt)

    def propose(self, sequence: list[int], features: Features, shape: DraftShape) -> Draft:
        self._index(sequence)
        tokens = sequence[-1:]
        for size in _NGRAM_SIZES:
            if start := self._continuations.get(tuple(sequence[-size:])):
                # A match close to the end is a repeating pattern, so it wraps around.
                tokens += (sequence[start : start + shape.depth] * shape.depth)[: shape.depth]
                break
        return Draft.chain(self._tensor(tokens))

    def _index(self, sequence: list[int]) -> None:
        for position in range(self._num_indexed, len(sequence)):
            for size in _NGRAM_SIZES:
                if position >= size:
                    self._continuations[tuple(sequence[position - size : position])] = position
        self._num_indexed = len(sequence)
