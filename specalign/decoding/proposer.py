"""Defines `Proposer`, the interface through which the decode loop runs every drafter."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from specalign.decoding.draft import Draft
from specalign.decoding.sampling import Sampler
from specalign.decoding.shapes import DraftShape
from specalign.target.hidden_states import HiddenStates
from specalign.target.packed_cache import PackedCacheView

ExpansionPolicy = Callable[[list[list[float]]], list[int]]
"""Decides, after each level of a draft, which of that level's nodes get children.

It takes the confidences of the level just drafted, as [parents][children]. The parents are the nodes that it returned
last time, in that order, or the root at first. It returns indices into the flattened level, or none to end the draft.
For a chain, it takes `[[confidence]]` and returns `[0]` or `[]`.
"""


class DraftRequest(NamedTuple):
    """Holds one sequence's proposer, and the arguments for its `propose`."""

    proposer: "Proposer"
    token_ids: list[int]
    hidden_states: HiddenStates
    shape: DraftShape
    expansion_policy: ExpansionPolicy | None


class Proposer(ABC):
    """Runs a drafter during decoding. One object holds the drafter's state for one request at a time.

    A subclass must implement `start` and `propose`. For each request, the decoder calls, in this order:

    1. `fork`, only if several requests are decoded together. The fork then gets the request's other calls.
    2. `start`, after the target's prefill.
    3. `propose`, through `propose_all`, in each round in which this drafter is used. The adaptive policy may skip it
       for any number of rounds, and calls `rollback` after verifying each of its drafts.
    4. `finish`.

    The anchor token is the sequence's newest token. The target has generated it but has not yet run its layers on it,
    so it has no hidden state. It is the root of the draft, and the drafter predicts what follows it.

    `hidden_states` maps each of `aux_layer_ids` to a tensor [positions, width] from the target. Every position is
    passed exactly once, in order, and rejected tokens are never passed. With a prompt of 4 tokens, for example:

        call                               tokens    anchor at    hidden states of positions
        start                              4         -            0 1 2
        propose, after the prefill         5         4            3
        propose, after 2 accepted tokens   8         7            4 5 6

    So the hidden state at position i always arrives together with token i + 1, which is how EAGLE pairs them.
    """

    # The ids of the target's layers whose hidden states the drafter reads.
    aux_layer_ids: tuple[int, ...] = ()

    # The most tokens that it can draft ahead. The default is in effect no limit.
    max_depth: int = 1 << 30

    # Whether `propose` takes a tree shape. Every drafter takes a chain.
    drafts_trees: bool = False

    # Whether it samples a chain above temperature 0, and sets `Draft.logits`. If not, the adaptive policy asks it for
    # trees at every temperature.
    can_sample_chains: bool = True

    # Whether `propose_all` drafts for all its sequences in shared forward passes, which makes each draft cheaper.
    batches_drafts: bool = False

    # Names the file of the drafter's timings. Drafters of one class share that file if this has the same repr, so it
    # should hold whatever decides the drafter's speed, such as its config.
    cost_key: object = None

    @abstractmethod
    def start(self, prompt: list[int], hidden_states: HiddenStates, sampler: Sampler) -> None:
        """Begins a request: drops all state of the previous one, and prefills the drafter's KV cache if it has one.

        `hidden_states` covers every prompt token but the last, so it is empty for a prompt of one token. `sampler` has
        the request's sampling parameters and seed, and a drafter must take all its random numbers from it.
        """

    @abstractmethod
    def propose(
        self,
        token_ids: list[int],
        hidden_states: HiddenStates,
        shape: DraftShape,
        expansion_policy: ExpansionPolicy | None = None,
    ) -> Draft:
        """Drafts the tokens that follow the anchor token, as ids in the target's vocabulary, on the target's device.

        `token_ids` holds the token ids of the prompt and of the output so far, ends with the anchor token, and must not
        be modified. `hidden_states` covers the positions from the previous draft's anchor token (for the first draft,
        from the last prompt token) up to, but not including, the present anchor token. The drafter's KV cache may
        still hold rejected tokens of the previous draft, which it must drop.

        `shape` is an upper limit, with a depth of at least 1. The draft may be smaller, down to the root alone.

        With an `expansion_policy`, the draft must have `confidences`. A drafter that works level by level also calls
        the policy before each level after the first, as `ChainBuilder` does. One that drafts all levels at once need
        not call it.
        """

    def rollback(self, num_accepted: int) -> None:  # noqa: B027
        """Tells the drafter that only `num_accepted` tokens of its last draft were accepted.

        Implement it only if the next draft reuses the KV cache entries of accepted tokens, as a draft model does. EAGLE
        needs no rollback here, since it computes those entries again from the target's hidden states.

        With a fixed shape this is not called, because the drafter can tell the number from the sequence's length. Under
        the adaptive policy it cannot, since lookup or another drafter may have added tokens too.
        """

    def finish(self) -> None:  # noqa: B027
        """Releases what the request held, once it has finished, been cancelled or failed.

        `start` must not rely on this having been called, since timing and replay call `start` repeatedly without it.
        """

    def fork(self, kv_cache: PackedCacheView) -> "Proposer":
        """Returns a proposer for one sequence of a batch, which shares this one's weights but not its request state.

        The default is a shallow copy, which is enough if `start` assigns all such state anew. A drafter with a KV cache
        must give the fork a new one. `kv_cache` is the sequence's part of the target's KV cache.
        """
        return copy.copy(self)

    def propose_all(self, calls: Sequence[DraftRequest]) -> list[Draft]:
        """Returns a draft for each sequence, in order. It is called on the original proposer, and not on the forks.

        Override it, and set `batches_drafts`, to draft for the whole batch in shared forward passes.
        """
        return [
            call.proposer.propose(call.token_ids, call.hidden_states, call.shape, call.expansion_policy)
            for call in calls
        ]

    def for_replay(self, text: list[int]) -> "Proposer":
        """Returns a proposer for measuring greedy acceptance along `text`, a prompt and the target's known output.

        Its drafts must be accepted exactly as this one's are. Override it if knowing the text makes drafting cheaper.
        """
        return self
