"""Holds a draft as a Python list on the host, where the adaptive policy can merge, score and prune it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto

from torch import Tensor

from specalign.decoding.draft import Draft, tree_depth


class NodeSource(IntEnum):
    """Says what proposed a node."""

    DRAFTER = auto()
    LOOKUP = auto()
    DRAFTER_AND_LOOKUP = auto()


@dataclass(slots=True)
class Node:
    """Holds one token of a draft tree. The defaults describe the root."""

    token: int
    parent: int = -1  # an index into the tree
    confidence: float = 1.0  # the uncalibrated probability of acceptance, given that the parent is accepted
    source: NodeSource = NodeSource.DRAFTER

    # The calibrated probability that this node and all its ancestors are accepted. It is also the number of tokens
    # that verifying this node is expected to add to the round. `AcceptanceStats` sets it.
    path_probability: float = 1.0


DraftTree = list[Node]
"""The root, which is the anchor token, comes first, and a parent comes before its children."""


def tree_from_draft(draft: Draft) -> DraftTree:
    """Copies a draft and its confidences to the host, which waits for the device."""
    confidences = [1.0]
    if draft.confidences is not None:
        confidences += draft.confidences.tolist()

    columns = zip(draft.tokens.tolist(), draft.parents.tolist(), confidences, strict=True)
    return [Node(token, parent, confidence) for token, parent, confidence in columns]


def draft_from_tree(tree: DraftTree, to_device: Callable[[Sequence[int]], Tensor]) -> Draft:
    """Copies a tree's tokens to the device. A tree with no branches becomes a chain, which needs no tree mask."""
    tokens = to_device([node.token for node in tree])
    parents = [node.parent for node in tree]
    depth = tree_depth(parents)
    if depth == len(tree) - 1:
        return Draft.chain(tokens)
    return Draft.tree(tokens, to_device(parents), max_depth=depth)


def merge_trees(drafter_tree: DraftTree, lookup_tree: DraftTree) -> DraftTree:
    """Returns the union of two trees with the same root. A node in both appears once, with a higher confidence."""
    merged = [replace(node) for node in drafter_tree]
    index_by_parent_and_token = {(node.parent, node.token): index for index, node in enumerate(merged)}

    merged_indices = [0]  # where each node of `lookup_tree` is in `merged`
    for node in lookup_tree[1:]:
        parent = merged_indices[node.parent]
        index = index_by_parent_and_token.get((parent, node.token))
        if index is None:
            index = len(merged)
            merged.append(replace(node, parent=parent))
        else:
            shared_node = merged[index]
            shared_node.source = NodeSource.DRAFTER_AND_LOOKUP
            # The token is taken to be wrong only if the drafter and lookup are both wrong, independently.
            shared_node.confidence = 1 - (1 - shared_node.confidence) * (1 - node.confidence)
        merged_indices.append(index)
    return merged


def prune_tree(tree: DraftTree, kept_indices: Sequence[int]) -> DraftTree:
    """Returns a tree of only these nodes. The indices ascend, and include the root and every kept node's parent."""
    new_indices = {old_index: new_index for new_index, old_index in enumerate(kept_indices)}
    new_indices[-1] = -1  # the root's parent
    return [replace(tree[index], parent=new_indices[tree[index].parent]) for index in kept_indices]


def likeliest_chain(tree: DraftTree) -> DraftTree:
    """Returns the chain that starts at the root and always takes the child with the highest path probability."""
    path = [0]
    while True:
        children = [index for index, node in enumerate(tree) if node.parent == path[-1]]
        if not children:
            return prune_tree(tree, path)
        path.append(max(children, key=lambda index: tree[index].path_probability))
