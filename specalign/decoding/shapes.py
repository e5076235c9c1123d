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
    is_scheduled: bool = False
    joins_lookup: bool = False

    @classmethod
    def chain(cls, length: int) -> "DraftShape":
        return cls(length, length)

    @classmethod
    def parse(cls, value: int | str) -> "DraftShape":
        """3 or "chain:3" is a chain of three tokens; "tree:16x4" is 16 nodes, at most four deep."""
        if value in ("auto", "auto+lookup"):
            return replace(AUTO, joins_lookup=value != "auto")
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
        return self.threshold is None and not self.is_scheduled

    def at_most(self, depth: int) -> "DraftShape":
        if depth >= self.depth or self.is_scheduled:
            return self
        return replace(self, depth=depth, num_nodes=self.num_nodes if self.is_tree and depth else depth)

    def __str__(self) -> str:
        if self.is_scheduled:
            return "auto+lookup" if self.joins_lookup else "auto"
        if self.depth == 0:
            return "none"
        if self.threshold is not None:
            return f"chain:{self.depth}@{self.threshold:.9f}".rstrip("0").removesuffix("@0.")
        return f"tree:{self.num_nodes}x{self.depth}" if self.is_tree else f"chain:{self.depth}"


NO_DRAFT = DraftShape.chain(0)
AUTO = DraftShape(24, 24, is_scheduled=True)
# The most that a scheduler asks of a drafter.
LONGEST, LARGEST = DraftShape.chain(AUTO.depth), DraftShape(AUTO.depth, 32)
