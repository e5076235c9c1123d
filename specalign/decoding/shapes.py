"""How much is drafted in a round."""

import re
from dataclasses import dataclass

from specalign.errors import UserError

MAX_BRANCHING = 10  # the children that a dynamic tree weighs for each node, and the nodes that a level expands


@dataclass(frozen=True)
class DraftShape:
    depth: int
    num_nodes: int  # drafted tokens, the root not counted

    @classmethod
    def chain(cls, length: int) -> "DraftShape":
        return cls(length, length)

    @classmethod
    def parse(cls, value: int | str) -> "DraftShape":
        """3 or "chain:3" is a chain of three tokens; "tree:16x4" is 16 nodes, at most four deep."""
        if chain := re.fullmatch(r"(?:chain:)?([1-9]\d*)", str(value)):
            return cls.chain(int(chain[1]))
        tree = re.fullmatch(r"tree:([1-9]\d*)x([1-9]\d*)", str(value))
        if tree and int(tree[1]) > int(tree[2]):
            return cls(depth=int(tree[2]), num_nodes=int(tree[1]))
        raise UserError(
            f"{value!r} is not a draft shape. Give a chain length of 1 or more, chain:LENGTH, or tree:NODESxDEPTH "
            "with more nodes than depth."
        )

    @property
    def is_tree(self) -> bool:
        return self.num_nodes > self.depth

    def at_most(self, depth: int) -> "DraftShape":
        depth = min(depth, self.depth)
        return DraftShape(depth, self.num_nodes if self.is_tree and depth else depth)

    def __str__(self) -> str:
        if self.depth == 0:
            return "none"
        return f"tree:{self.num_nodes}x{self.depth}" if self.is_tree else f"chain:{self.depth}"


NO_DRAFT = DraftShape.chain(0)
