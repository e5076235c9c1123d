"""Holds one sequence's draft as a Python list, for the work that is done on the host: lookup, and calibration."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch

from specalign.decoding.draft import NO_PARENT, Draft
from specalign.utils.tensors import to_device


class NodeSource(IntEnum):
    """Says what proposed a node. The values index a table of calibrations."""

    DRAFTER = 0
    LOOKUP = 1
    DRAFTER_AND_LOOKUP = 2


@dataclass(slots=True)
class Node:
    """Holds one token of a draft tree. The defaults describe the root."""

    token: int
    parent: int = NO_PARENT  # an index into the tree
    confidence: float = 1.0  # the uncalibrated probability of acceptance, given that the parent is accepted
    source: NodeSource = NodeSource.DRAFTER

    # The calibrated probability that this node and all its ancestors are accepted. It is also the number of tokens
    # that verifying this node is expected to add to the round. `AcceptanceStats` sets it.
    path_probability: float = 1.0


DraftTree = list[Node]
"""The root, which is the anchor token, comes first, and a parent comes before its children."""

_PADDING = Node(token=0, confidence=0.0)


def draft_from_trees(
    trees: Sequence[DraftTree], batch_size: int, num_drafted: int, device: torch.device, needs_tree_mask: bool = False
) -> Draft:
    """Copies trees to the device, padded to `batch_size` rows of `num_drafted` nodes after the root.

    If no tree has a branch, the result is a batch of chains, with no tree mask unless one is asked for.
    """
    rows = [[*tree, *[_PADDING] * (1 + num_drafted - len(tree))] for tree in trees]
    rows += [[_PADDING] * (1 + num_drafted)] * (batch_size - len(trees))

    tokens = to_device([[node.token for node in row] for row in rows], device)
    parents = to_device([[node.parent for node in row] for row in rows], device)
    confidences = to_device([[node.confidence for node in row[1:]] for row in rows], device, torch.float32)

    if not needs_tree_mask and all(node.parent == index - 1 for tree in trees for index, node in enumerate(tree)):
        return Draft(tokens, parents, confidences=confidences)
    return Draft.tree(tokens, parents, max_depth=num_drafted, confidences=confidences)


def likeliest_nodes(tree: DraftTree, num_drafted: int) -> DraftTree:
    """Returns the tree of the root and the `num_drafted` other nodes with the highest path probabilities."""
    # No node is likelier than its parent, and the sort is stable, so a kept node's parent is kept too.
    by_probability = sorted(range(len(tree)), key=lambda index: -tree[index].path_probability)
    kept = sorted(by_probability[: 1 + num_drafted])

    new_indices = {old_index: new_index for new_index, old_index in enumerate(kept)}
    new_indices[NO_PARENT] = NO_PARENT
    nodes = (tree[index] for index in kept)
    return [Node(old.token, new_indices[old.parent], old.confidence, old.source, old.path_probability) for old in nodes]
