"""Defines `Proposer`, the interface through which the decode loop runs every drafter."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from specalign.decoding.batch import Batch
from specalign.decoding.draft import Draft
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.sequence import Sequence
from specalign.decoding.shapes import MAX_BRANCHING, DraftShape
from specalign.target.cache import SlotCache
from specalign.target.hidden_states import HiddenStates
from specalign.target.step import Slots, Step, chain_step

NO_LIMIT = 1 << 30

ExpansionPolicy = Callable[[Tensor], Tensor | None]
"""Decides, after each level of a draft, which of that level's nodes get children.

It takes the confidences of the level just drafted, as [batch, parents, children]. The parents are the nodes that it
returned last time, or the root at first. It returns indices [batch, nodes] into each row's flattened level, or None to
end the draft. It reads the confidences on the host, so it is given only where `ModelRunner.reads_are_free`.
"""


class TreeBuilder(Protocol):
    """Builds a single sequence's draft on the host, in place of `grow_tree`'s tensor operations."""

    def add_level(self, logits: Tensor, draft_to_target_ids: Tensor | None) -> tuple[Tensor, Tensor] | None:
        """Takes the logits [parents, draft vocabulary] of the nodes that it returned last time, or of the root.

        It returns the tokens to expand next, and the row of each one's parent, both [1, nodes]. None ends the draft.
        """

    def draft(self) -> Draft:
        """Returns what the target verifies."""


class NewEntries(NamedTuple):
    """Holds the part of each sequence that a drafter has not read yet, padded on the right.

    For a drafter that reads hidden states, entry i is the target's hidden state at position i together with token
    i + 1, as in EAGLE. For any other, entry i is token i. In a draft request, the last entry has the anchor token.

    With a prompt of 4 tokens, EAGLE gets these entries:

        call                               tokens    anchor at    entries
        prefill                            4         -            0 1 2
        propose, after the prefill         5         4            3
        propose, after 2 accepted tokens   8         7            4 5 6
    """

    slots: Slots
    starts: Tensor  # [batch]: the index of each row's first new entry
    counts: Tensor  # [batch]: how many of its columns are not padding
    tokens: Tensor  # [batch, columns]
    hidden_states: HiddenStates  # [batch, columns, width] for each of `Proposer.aux_layer_ids`

    @property
    def ends(self) -> Tensor:
        """Returns each row's number of entries [batch], the new ones included."""
        return self.starts + self.counts

    def step(self) -> Step:
        """Describes the causal pass that adds the new entries to the drafter's cache."""
        return chain_step(self.slots, self.starts, self.tokens.shape[1])

    def last_indices(self) -> Tensor:
        """Returns the index [batch] of each row's last entry among the flattened columns of the batch."""
        batch_size, num_columns = self.tokens.shape
        return self.counts + torch.arange(-1, batch_size * num_columns - 1, num_columns, device=self.counts.device)


class DraftRequest(NamedTuple):
    """Asks for a draft for every sequence of a batch."""

    new: NewEntries
    anchors: Tensor  # [batch]
    shape: DraftShape  # with a depth of at least 1
    max_depths: Tensor  # [batch]: the decoder turns deeper nodes into padding, so a tree should spend none there
    sampling: SamplingParams
    uniforms: Tensor | None  # [batch, depth or more]: for sampling each level's token; None when greedy
    needs_confidences: bool
    expansion_policy: ExpansionPolicy | None
    host_draft: Draft | None  # what `Proposer.draft_on_host` returned
    tree_builder: TreeBuilder | None = None  # only for a drafter that `grows_trees`


class Proposer(ABC):
    """Runs a drafter for a whole batch during decoding.

    A subclass must implement `propose`. On a GPU that is captured in a CUDA graph, with the rest of the round. So it
    must not read a tensor on the host, or keep any state of a request other than in `cache`.

    The decoder keeps track of how much of each sequence the drafter has read, and gives it the rest as `NewEntries`.
    Rejected tokens are never among them. The drafter rolls nothing back: new entries overwrite those of its last draft.
    """

    # The ids of the target's layers whose hidden states the drafter reads.
    aux_layer_ids: tuple[int, ...] = ()

    # Its own KV cache, which the decoder sizes. A drafter without one is only ever given a sequence's last entry.
    cache: SlotCache | None = None

    # Whether the entries of its accepted draft tokens stay valid, as a draft model's do. EAGLE's were made from hidden
    # states that it predicted, so it is given those entries again, with the target's.
    keeps_draft_entries: bool = False

    # Whether its cache holds the states of recurrent layers.
    is_recurrent: bool = False

    max_depth: int = NO_LIMIT  # the most tokens that it can draft ahead
    context_length: int = NO_LIMIT  # it drafts no token beyond this position

    # Whether `propose` takes a tree shape. Every drafter takes a chain.
    drafts_trees: bool = False

    # Whether it calls `grow_tree` for a request with a `tree_builder`. The adaptive policy then builds a single
    # sequence's trees that way on a CPU, even without `drafts_trees`. If it also `keeps_draft_entries`, it must cache
    # the nodes in the order in which they are expanded, as `LevelSteps` does.
    grows_trees: bool = False

    # Whether it copies from the text as well as lookup does. A tree that is built on the host then takes lookup's
    # confidence only for nodes whose parent the drafter has not expanded.
    copies_from_text: bool = False

    # The slope and the offset that first turn its confidence's log-odds into those of a greedy target's acceptance.
    # The adaptive policy goes on to learn them.
    greedy_calibration: tuple[float, float] = (1.0, 0.0)

    # Whether it samples a chain above temperature 0, and sets `Draft.logits`. If not, the adaptive policy asks it for
    # trees at every temperature.
    can_sample_chains: bool = True

    # Why it runs as it is stored even where drafters are compressed, if that is so.
    compression_unsupported_reason: str | None = None

    # Why it takes only one sequence at a time, and why its drafting cannot be captured, if that is so.
    batch_unsupported_reason: str | None = None
    capture_unsupported_reason: str | None = None

    # Names the file of the drafter's timings. Drafters of one class share that file if this has the same repr, so it
    # should hold whatever decides the drafter's speed, such as its config.
    cost_key: object = None

    @abstractmethod
    def propose(self, request: DraftRequest) -> Draft:
        """Adds `request.new` to the cache, and drafts the tokens that follow each anchor, as the target's token ids.

        `ChainBuilder` and `grow_tree` do the rest: sampling, confidences and asking the expansion policy.
        """

    def prefill(self, new: NewEntries) -> None:  # noqa: B027
        """Adds entries to the cache without drafting: a chunk of the prompts, or of the rounds that it missed."""

    def max_draft_entries(self, shape: DraftShape) -> int:
        """Returns the most entries that drafting in this shape adds to a slot of the cache."""
        return shape.depth * (min(MAX_BRANCHING, shape.num_nodes) if shape.is_tree else 1)

    def start(self, sequence: Sequence) -> None:  # noqa: B027
        """Is told, on the host, that a sequence has begun."""

    def finish(self, sequence: Sequence) -> None:  # noqa: B027
        """Is told, on the host, that a sequence has finished, been cancelled or failed."""

    def draft_on_host(self, batch: Batch, shape: DraftShape) -> Draft | None:
        """Runs before each `propose`, outside any graph. Only a `HostProposer` drafts here."""
        return None

    def for_replay(self, texts: list[list[int]]) -> "Proposer":
        """Returns a proposer for measuring greedy acceptance along known texts, one for each slot.

        Its drafts must be accepted exactly as this one's are. Override it if knowing the text makes drafting cheaper.
        """
        return self


class HostProposer(Proposer):
    """Drafts in Python from each sequence's token ids, as lookup does. The draft is then an input of the round."""

    @abstractmethod
    def draft_on_host(self, batch: Batch, shape: DraftShape) -> Draft:
        """Returns a draft with `batch.size` rows that fits `shape`. `draft_from_trees` makes one from Python lists."""

    def propose(self, request: DraftRequest) -> Draft:
        assert request.host_draft is not None
        return request.host_draft
