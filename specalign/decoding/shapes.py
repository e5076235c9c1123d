"""How much is drafted in a round."""

import re
from dataclasses import dataclass, replace

from specalign.utils.errors import UserError

MAX_BRANCHING = 10  # the children that a dynamic tree weighs for each node, and the nodes that a level expands


@dataclass(frozen=True)
class DraftShape:
    depth: int
    num_nodes: int  # drafted tokens, the root not counted
    threshold: float | None = None  # a chain ends before its first token with less confidence
    is_adaptive: bool = False
    adds_lookup: bool = False

    @classmethod
    def chain(cls, length: int) -> "DraftShape":
        return cls(length, length)

    @classmethod
    def parse(cls, value: int | str) -> "DraftShape":
        """3 or "chain:3" is a chain of three tokens; "tree:16x4" is 16 nodes, at most four deep."""
        if value in ("auto", "auto+lookup"):
            return replace(AUTO, adds_lookup=value != "auto")
        if chain := re.fullmatch(r"(?:chain:)?([1-9]\d*)(?:@(0?\.\d+))?", str(value)):
            return replace(cls.chain(int(chain[1])), threshold=float(chain[2]) if chain[2] else None)
        tree = re.fullmatch(r"tree:([1-9]\d*)x([1-9]\d*)", str(value))
        if tree and int(tree[1]) > int(tree[2]):
            return cls(depth=int(tree[2]), num_nodes=int(tree[1]))
        raise UserError(
            f"{value!r} is not a draft shape. Give auto, auto+lookup, a chain length of 1 or more, chain:LENGTH, "
            "chain:LENGTH@CONFIDENCE with a confidence below 1, or tree:NODESxDEPTH with more nodes than depth."
        )

    @property
    def is_tree(self) -> bool:
        return self.num_nodes > self.depth

    @property
    def is_fixed(self) -> bool:
        return self.threshold is None and not self.is_adaptive

    def at_most(self, depth: int) -> "DraftShape":
        if depth >= self.depth or self.is_adaptive:
            return self
        return replace(self, depth=depth, num_nodes=self.num_nodes if self.is_tree and depth else depth)

    def __str__(self) -> str:
        if self.is_adaptive:
            return "auto+lookup" if self.adds_lookup else "auto"
        if self.depth == 0:
            return "none"
        if self.threshold is not None:
            return f"chain:{self.depth}@{self.threshold:.9f}".rstrip("0").removesuffix("@0.")
        return f"tree:{self.num_nodes}x{self.depth}" if self.is_tree else f"chain:{self.depth}"


NO_DRAFT = DraftShape.chain(0)
AUTO = DraftShape(24, 24, is_adaptive=True)
# The most that a scheduler asks of a drafter.
LONGEST_CHAIN, LARGEST_TREE = DraftShape.chain(AUTO.depth), DraftShape(AUTO.depth, 32)
