"""Describes how much is drafted in a round: a chain, a tree, or whatever the adaptive policy chooses."""

import re
from dataclasses import dataclass, replace

from specalign.utils.errors import UserError

# In a dynamic tree, the most children that a node is given, and the most nodes of a level that are expanded.
MAX_BRANCHING = 10

_CHAIN_PATTERN = r"(?:chain:)?(?P<length>[1-9]\d*)(?:@(?P<threshold>0?\.\d+))?"
_TREE_PATTERN = r"tree:(?P<num_nodes>[1-9]\d*)x(?P<depth>[1-9]\d*)"


@dataclass(frozen=True)
class DraftShape:
    """Limits the depth and size of a draft. It is a chain if the two are equal, and otherwise a tree."""

    depth: int  # drafted tokens on the longest path
    num_nodes: int  # drafted tokens in all, which does not count the root
    threshold: float | None = None  # if set, a chain ends before its first token with a lower confidence
    is_adaptive: bool = False  # the adaptive policy chooses each round's draft
    adds_lookup: bool = False  # the adaptive policy also uses prompt lookup

    @classmethod
    def chain(cls, length: int) -> "DraftShape":
        return cls(depth=length, num_nodes=length)

    @classmethod
    def parse(cls, value: int | str) -> "DraftShape":
        """Parses a shape as the user writes it.

        3 or "chain:3" is a chain of three tokens, and "chain:3@0.5" gives it a threshold. "tree:16x4" is 16 nodes, at
        most four deep. "auto" and "auto+lookup" are adaptive.
        """
        if value in ("auto", "auto+lookup"):
            return replace(AUTO, adds_lookup=value == "auto+lookup")

        if chain := re.fullmatch(_CHAIN_PATTERN, str(value)):
            length = int(chain["length"])
            threshold = float(chain["threshold"]) if chain["threshold"] else None
            return cls(depth=length, num_nodes=length, threshold=threshold)

        if tree := re.fullmatch(_TREE_PATTERN, str(value)):
            shape = cls(depth=int(tree["depth"]), num_nodes=int(tree["num_nodes"]))
            if shape.is_tree:
                return shape

        raise UserError(
            f"{value!r} is not a draft shape. Give auto, auto+lookup, a chain length of 1 or more, chain:LENGTH, "
            "chain:LENGTH@CONFIDENCE with a confidence below 1, or tree:NODESxDEPTH with more nodes than depth."
        )

    @property
    def is_tree(self) -> bool:
        return self.num_nodes > self.depth

    @property
    def has_constant_size(self) -> bool:
        """Says whether the size of a draft is independent of the drafter's confidences."""
        return self.threshold is None and not self.is_adaptive

    def at_most(self, depth: int) -> "DraftShape":
        """Returns this shape, limited to `depth`. A tree keeps its number of nodes. An adaptive shape is unchanged."""
        if depth >= self.depth or self.is_adaptive:
            return self
        if self.is_tree and depth:
            return replace(self, depth=depth)
        return replace(self, depth=depth, num_nodes=depth)

    def __str__(self) -> str:
        if self.is_adaptive:
            return "auto+lookup" if self.adds_lookup else "auto"
        if self.depth == 0:
            return "none"
        if self.threshold is not None:
            # Trailing zeros are dropped, and so is a threshold of zero.
            return f"chain:{self.depth}@{self.threshold:.9f}".rstrip("0").removesuffix("@0.")
        if self.is_tree:
            return f"tree:{self.num_nodes}x{self.depth}"
        return f"chain:{self.depth}"


NO_DRAFT = DraftShape.chain(0)
# For `auto`, `num_nodes` is only a placeholder. Its real limits are below.
AUTO = DraftShape(depth=24, num_nodes=24, is_adaptive=True)

# The largest drafts that the adaptive policy asks a drafter for.
LONGEST_CHAIN = DraftShape.chain(AUTO.depth)
# A recurrent layer stores a state for each token of a chain, and one state may take a hundred megabytes in all.
LONGEST_RECURRENT_CHAIN = DraftShape.chain(8)
LARGEST_TREE = DraftShape(depth=AUTO.depth, num_nodes=32)
