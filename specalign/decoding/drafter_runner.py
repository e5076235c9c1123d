"""Runs one proposer for the decode loop, and keeps track of how much of each sequence it has read."""

from collections import abc
from typing import NamedTuple

import torch
from torch import Tensor

from specalign.decoding.batch import Batch, RoundInputs
from specalign.decoding.draft import Draft
from specalign.decoding.proposer import DraftRequest, ExpansionPolicy, NewEntries, Proposer, TreeBuilder
from specalign.decoding.random_numbers import DRAFT
from specalign.decoding.scheduler import prefill_chunk_size
from specalign.decoding.sequence import Sequence
from specalign.decoding.shapes import DraftShape
from specalign.target.cache import SlotCache
from specalign.target.step import Slots

# A captured round pads the new entries to one of these widths. A drafter that is further behind catches up first.
_NEW_ENTRY_WIDTHS = (2, 8, 32)
_MAX_NEW_ENTRIES = _NEW_ENTRY_WIDTHS[-1]
# A recurrent draft model stores a state for each new entry. It has at most two, unless it has missed a round.
_MAX_NEW_RECURRENT_ENTRIES = _NEW_ENTRY_WIDTHS[0]


class DrafterCall(NamedTuple):
    """Holds what the host decides about one drafter's part in a round."""

    runner: "DrafterRunner"
    shape: DraftShape
    slots: Slots
    starts: Tensor  # [batch]: the first entry that the drafter has not read
    counts: Tensor  # [batch]: the number of those entries
    num_columns: int  # at least the largest count
    max_depths: Tensor  # [batch]: 0 in the rows that do not use this drafter's draft
    host_draft: Draft | None


class DrafterRunner:
    """Gives a proposer the entries that it lacks, from the tokens and hidden states in the target's cache.

    Those stay in that cache until the sequence ends, so a drafter can be skipped for any number of rounds.
    """

    def __init__(self, proposer: Proposer, history: SlotCache, index: int = 0) -> None:
        self.proposer = proposer
        self.index = index  # among the decoder's drafters
        self._history = history
        self._token_offset = 1 if proposer.aux_layer_ids else 0  # entry i has the token at i + this; see `NewEntries`
        self._max_new_entries = _MAX_NEW_RECURRENT_ENTRIES if proposer.is_recurrent else _MAX_NEW_ENTRIES
        self._num_cached: dict[int, int] = {}  # valid entries in the drafter's cache, by slot

    def capacity_for(self, length: int, shape: DraftShape) -> int:
        """Returns the capacity that the drafter's cache needs for sequences of this length."""
        return length + _MAX_NEW_ENTRIES + self.proposer.max_draft_entries(shape)

    def max_pass_tokens(self, shape: DraftShape) -> int:
        """Returns how many tokens of a round the drafter's recurrent layers must be able to roll back."""
        return self._max_new_entries + shape.depth if self.proposer.is_recurrent else 1

    def max_depth(self, sequence: Sequence) -> int:
        """Returns the depth of the deepest draft that the sequence has room for, which may be 0."""
        room = self.proposer.context_length - len(sequence.token_ids)
        return max(0, min(sequence.max_draft_depth, room))

    def num_behind(self, sequence: Sequence) -> int:
        """Returns how many entries the drafter must read before the one that has the anchor token."""
        return self._num_entries(sequence) - 1 - self._first_unread(sequence)

    def start(self, sequences: list[Sequence]) -> None:
        """Prefills the drafter's cache with the prompts of sequences that have just got their first token."""
        for sequence in sequences:
            self._num_cached[sequence.slot] = 0
            self.proposer.start(sequence)

        drafting = [sequence for sequence in sequences if self.max_depth(sequence) and not sequence.finish_reason]
        if drafting and self.proposer.cache is not None:
            self.proposer.cache.clear(self._batch_of(drafting).slots(0).indices, start=0)
            # Padding after a prompt would enter a recurrent layer's state.
            for group in [[sequence] for sequence in drafting] if self.proposer.is_recurrent else [drafting]:
                self._catch_up(group)

    def prepare(self, batch: Batch, shape: DraftShape, is_chosen: abc.Sequence[bool] | None = None) -> DrafterCall:
        """Does the host's part of drafting. The drafter runs on every row, and only the chosen rows use its draft."""
        starts = []
        counts = []
        max_depths = []
        for row, sequence in enumerate(batch.sequences):
            max_depth = self.max_depth(sequence)
            if max_depth and self.num_behind(sequence) >= self._max_new_entries:
                self._catch_up([sequence])

            starts.append(self._first_unread(sequence))
            if max_depth:
                counts.append(self.num_behind(sequence) + 1)
                self._num_cached[sequence.slot] = self._num_entries(sequence)
            else:
                counts.append(1)  # the row is treated as padding

            uses_draft = max_depth > 0 and (is_chosen is None or is_chosen[row])
            max_depths.append(max_depth if uses_draft else 0)
            sequence.rounds_by_drafter[self.index] += uses_draft

        num_columns = max(counts)
        if batch.is_captured and self.proposer.cache is not None:
            num_columns = next(width for width in _NEW_ENTRY_WIDTHS if width >= num_columns)

        return DrafterCall(
            runner=self,
            shape=shape,
            slots=batch.slots(num_new_entries=num_columns + self.proposer.max_draft_entries(shape)),
            # A drafter may share the target's cache, so even its padding rows start after the shared prefix.
            starts=batch.per_row(starts, padding=batch.shared_prefix_length),
            counts=batch.per_row(counts, padding=1),
            num_columns=num_columns,
            max_depths=batch.per_row(max_depths),
            host_draft=self.proposer.draft_on_host(batch, shape),
        )

    def draft(
        self,
        call: DrafterCall,
        inputs: RoundInputs,
        needs_confidences: bool = False,
        expansion_policy: ExpansionPolicy | None = None,
        tree_builder: TreeBuilder | None = None,
    ) -> Draft:
        """Does the device's part of drafting. The anchor tokens must already be in the target's cache."""
        request = DraftRequest(
            new=self._new_entries(call.slots, call.starts, call.counts, call.num_columns),
            anchors=inputs.anchors,
            shape=call.shape,
            max_depths=call.max_depths,
            sampling=inputs.sampling,
            uniforms=None if inputs.uniforms is None else inputs.uniforms[..., DRAFT],
            needs_confidences=needs_confidences,
            expansion_policy=expansion_policy,
            host_draft=call.host_draft,
            tree_builder=tree_builder,
        )
        draft = self.proposer.propose(request)
        # A tree builder keeps to its one sequence's depth.
        return draft if tree_builder else draft.padded_beyond(call.max_depths)

    def record_accepted(self, sequence: Sequence, num_accepted: int, num_drafted: int) -> None:
        """Keeps the entries of a chain's accepted tokens, if they stay valid. Its last token never had an entry."""
        if num_drafted:
            self.keep_draft_entries(sequence, min(num_accepted, num_drafted - 1))

    def keep_draft_entries(self, sequence: Sequence, count: int) -> None:
        """Keeps the first `count` entries of the last draft, which must be of accepted tokens, if they stay valid."""
        if self.proposer.keeps_draft_entries:
            self._num_cached[sequence.slot] += count

    def _num_entries(self, sequence: Sequence) -> int:
        return len(sequence.token_ids) - self._token_offset

    def _first_unread(self, sequence: Sequence) -> int:
        if self.proposer.cache is None:
            return self._num_entries(sequence) - 1
        return self._num_cached[sequence.slot]

    def _catch_up(self, sequences: list[Sequence]) -> None:
        """Has the drafter read all but each sequence's last entry, in chunks. All must start at the same entry."""
        batch = self._batch_of(sequences)
        slots = batch.slots(num_new_entries=0)
        ends = [self._num_entries(sequence) - 1 for sequence in sequences]
        chunk_size = max(1, prefill_chunk_size(batch.device.type) // len(sequences))

        # Even with nothing to read there is one pass, which allocates the cache before any graph is captured.
        last_end = max(*ends, 1)
        for start in range(self._first_unread(sequences[0]), last_end, chunk_size):
            num_columns = min(chunk_size, last_end - start)
            counts = batch.per_row([min(max(end - start, 1), num_columns) for end in ends])
            self.proposer.prefill(self._new_entries(slots, batch.per_row([start] * len(ends)), counts, num_columns))

        for sequence, end in zip(sequences, ends, strict=True):
            self._num_cached[sequence.slot] = end

    def _batch_of(self, sequences: list[Sequence]) -> Batch:
        return Batch(sequences, self._history.device)

    def _new_entries(self, slots: Slots, starts: Tensor, counts: Tensor, num_columns: int) -> NewEntries:
        # The padding repeats each row's last entry, so that it never holds what an earlier sequence left.
        columns = torch.arange(num_columns, device=starts.device)
        entries = starts[:, None] + torch.minimum(columns, counts[:, None] - 1)
        return NewEntries(
            slots=slots,
            starts=starts,
            counts=counts,
            tokens=self._history.read_tokens(slots.indices, entries + self._token_offset),
            hidden_states=self._history.read_hidden_states(slots.indices, entries, self.proposer.aux_layer_ids),
        )
