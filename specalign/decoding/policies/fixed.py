"""Has each row draft the same shape in every round. `Scheduler` chooses instead."""

from collections.abc import Sequence
from itertools import takewhile

from specalign.decoding.draft import Draft, Proposer
from specalign.decoding.sequence import Request, Row, VerifyResult
from specalign.decoding.shapes import DraftShape
from specalign.target.runner import ModelRunner


class FixedDraftPolicy:
    def __init__(self, target: ModelRunner, proposers: Sequence[Proposer], shape: DraftShape) -> None:
        self.target, self.proposers, self.shape = target, proposers, shape

    def begin(self, jobs: Sequence[Request], budget: int | None) -> None:
        """A call of the decoder starts."""

    def reset(self) -> None:
        """Drops what earlier calls have taught it."""

    def draft(self, rows: Sequence[Row]) -> list[Draft]:
        threshold, drafts = self.shape.threshold, {}
        expansion_policy = None if threshold is None else lambda level: [0] if level[0][0] >= threshold else []
        active = [row for row in rows if row.room and self.shape.depth]
        if calls := [
            row.drafter_states[0].call(row.sequence, self.shape.at_most(row.room), expansion_policy) for row in active
        ]:
            drafts = dict(zip(active, self.proposers[0].propose_all(calls), strict=True))
        if threshold is not None:
            drafts = {row: _confident(draft, threshold) for row, draft in drafts.items()}
        return [drafts.get(row) or Draft.chain(self.target.tensor(row.sequence[-1:])) for row in rows]

    def learn(self, verdicts: Sequence[VerifyResult]) -> None:
        """What became of the last drafts."""


def _confident(draft: Draft, threshold: float) -> Draft:
    confidences = [] if draft.confidences is None else draft.confidences.tolist()
    return draft.cut(sum(1 for _ in takewhile(lambda confidence: confidence >= threshold, confidences)))
