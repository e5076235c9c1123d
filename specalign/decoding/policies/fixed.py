"""Implements the draft policy for a shape that the user chose, and for plain decoding."""

from specalign.decoding.draft import Draft
from specalign.decoding.policies.base import DraftPolicy
from specalign.decoding.proposer import ExpansionPolicy, Proposer
from specalign.decoding.sequence import Sequence
from specalign.decoding.shapes import DraftShape
from specalign.target.runner import ModelRunner


class FixedDraftPolicy(DraftPolicy):
    """Asks one drafter for the same shape in every round. If the shape has a threshold, a chain may end early."""

    def __init__(self, target: ModelRunner, proposers: list[Proposer], shape: DraftShape) -> None:
        super().__init__(target, proposers)
        self._shape = shape

    def draft(self, sequences: list[Sequence]) -> list[Draft]:
        drafts: dict[Sequence, Draft] = {}
        drafting = [sequence for sequence in sequences if sequence.max_draft_depth and self._shape.depth]
        if drafting:
            drafts.update(zip(drafting, self._run_drafter(drafting), strict=True))

        for sequence in sequences:
            if sequence not in drafts:
                # The anchor token alone is plain decoding.
                drafts[sequence] = Draft.chain(self.target.tensor(sequence.token_ids[-1:]))
        return [drafts[sequence] for sequence in sequences]

    def _run_drafter(self, sequences: list[Sequence]) -> list[Draft]:
        threshold = self._shape.threshold
        expansion_policy = None if threshold is None else _expand_while_confident(threshold)

        draft_requests = []
        for sequence in sequences:
            shape = self._shape.at_most(sequence.max_draft_depth)
            drafter_state = sequence.drafter_states[0]
            draft_requests.append(drafter_state.make_draft_request(sequence.token_ids, shape, expansion_policy))
        drafts = self.proposers[0].propose_all(draft_requests)

        if threshold is None:
            return drafts
        # A drafter stops only after drafting a token below the threshold, and some draft the whole chain at once.
        return [_confident_prefix(draft, threshold) for draft in drafts]


def _expand_while_confident(threshold: float) -> ExpansionPolicy:
    """Returns an expansion policy that continues a chain while its newest token's confidence reaches `threshold`."""

    def expansion_policy(confidences: list[list[float]]) -> list[int]:
        return [0] if confidences[0][0] >= threshold else []

    return expansion_policy


def _confident_prefix(draft: Draft, threshold: float) -> Draft:
    """Cuts a chain before its first token whose confidence does not reach `threshold`."""
    confidences = [] if draft.confidences is None else draft.confidences.tolist()
    length = 0
    while length < len(confidences) and confidences[length] >= threshold:
        length += 1
    return draft.truncated(length)
