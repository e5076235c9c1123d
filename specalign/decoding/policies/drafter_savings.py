"""Accounts for the time that each drafter saves on each sequence, and for the tokens that it has yet to read."""

from collections import abc, defaultdict

from specalign.decoding.batch import Batch
from specalign.decoding.draft import VerifyResult
from specalign.decoding.drafter_runner import DrafterRunner
from specalign.decoding.policies.feedback import DraftCounts, Feedback
from specalign.decoding.policies.host_tree import HostTreeBuilder
from specalign.decoding.policies.round_state import RoundState
from specalign.decoding.policies.speed_stats import DrafterStats
from specalign.decoding.sequence import Sequence


class DrafterSavings:
    """Keeps a `DrafterStats` for each drafter on each running sequence. A drafter is named by its index."""

    def __init__(self, drafters: list[DrafterRunner]) -> None:
        self._drafters = drafters
        self._stats: dict[Sequence, list[DrafterStats]] = defaultdict(lambda: [DrafterStats() for _ in drafters])

    def most_promising(self, sequence: Sequence, indices: abc.Iterable[int]) -> int:
        """Returns the drafter that has lately saved the most time on the sequence, with a bonus for little use."""
        stats = self._stats[sequence]
        return max(indices, key=lambda index: stats[index].optimistic_savings)

    def num_tokens_behind(self, batch: Batch, index: int) -> int:
        """Returns how many of the batch's tokens were generated in rounds without this drafter."""
        return sum(self._stats[sequence][index].num_tokens_behind for sequence in batch.sequences)

    def record_round(self, state: RoundState, batch: Batch, results: list[VerifyResult], feedback: Feedback) -> float:
        """Records a round in which drafters ran, and returns the mean plain steps that they saved, or minus a loss."""
        plain_step_seconds = state.costs.plain_step_seconds
        verification_seconds = state.costs.target_seconds[feedback.num_verified] - plain_step_seconds
        steps_per_node = verification_seconds / max(1, feedback.num_verified) / plain_step_seconds

        net_tokens = 0.0
        for row, (sequence, result) in enumerate(zip(batch.sequences, results, strict=True)):
            chosen = state.choices[row]
            counts = feedback.counts(row, result.path)
            num_behind = _keep_draft_entries(self._drafters[chosen], sequence, result, counts, state.tree_builder)

            # A node that lookup proposed too counts neither as the drafter's gain nor as its cost.
            tokens_gained = counts.num_accepted_alone - steps_per_node * counts.num_charged
            net_tokens += tokens_gained
            for index, stats in enumerate(self._stats[sequence]):
                if index == chosen:
                    steps_saved = tokens_gained - state.draft_seconds[index] / plain_step_seconds
                    stats.record_draft(steps_saved, num_behind)
                else:
                    stats.record_skipped_round(len(result.tokens), has_caught_up=index in state.keys)

        return net_tokens / len(results) - sum(state.draft_seconds.values()) / plain_step_seconds

    def record_skipped_round(self, batch: Batch, results: list[VerifyResult]) -> None:
        """Records a round in which no drafter ran."""
        for sequence, result in zip(batch.sequences, results, strict=True):
            for stats in self._stats[sequence]:
                stats.record_skipped_round(num_new_tokens=len(result.tokens))

    def forget(self, sequence: Sequence) -> None:
        self._stats.pop(sequence, None)


def _keep_draft_entries(
    drafter: DrafterRunner,
    sequence: Sequence,
    result: VerifyResult,
    counts: DraftCounts,
    builder: HostTreeBuilder | None,
) -> int:
    """Keeps the valid entries of a draft. Returns the tokens to read again that a draft's timing leaves out."""
    accepted_tokens = result.tokens[:-1]
    if builder and drafter.proposer.keeps_draft_entries:
        num_entries = builder.count_entries_of(accepted_tokens)
        drafter.keep_draft_entries(sequence, num_entries)
        # As in a chain, the last accepted token is read with the next anchor at almost no cost.
        return max(0, len(accepted_tokens) - num_entries - 1)

    drafter.record_accepted(sequence, counts.num_accepted, counts.num_drafted)
    return len(accepted_tokens) - counts.num_accepted
