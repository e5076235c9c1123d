"""A draft tree on the host, where it can be joined with another and pruned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from specalign.decoding.draft import Draft, tree_depth

DRAFTED, FOUND, BOTH = "drafted", "found", "both"  # by a drafter, by lookup, or by each


@dataclass(slots=True)
class Node:
    token: int
    parent: int = -1
    confidence: float = 1.0
    source: str = DRAFTED
    survival: float = 1.0  # the calibrated chance that the round gets this far


DraftTree = list[Node]  # the root first, and a parent before its children


def sketch_of(draft: Draft) -> DraftTree:
    confidences = [1.0, *([] if draft.confidences is None else draft.confidences.tolist())]
    return [Node(*node) for node in zip(draft.tokens.tolist(), draft.parents.tolist(), confidences, strict=True)]


def joined(drafted: DraftTree, found: DraftTree) -> DraftTree:
    """A path that both hold appears once, and is more likely for that."""
    nodes, places = [replace(node) for node in drafted], [0]
    children = {(node.parent, node.token): index for index, node in enumerate(nodes)}
    for node in found[1:]:
        place = children.get((places[node.parent], node.token), len(nodes))
        if place == len(nodes):
            nodes.append(replace(node, parent=places[node.parent]))
        else:
            nodes[place].source = BOTH
            nodes[place].confidence = 1 - (1 - nodes[place].confidence) * (1 - node.confidence)
        places.append(place)
    return nodes


def pruned(nodes: DraftTree, kept: Sequence[int]) -> DraftTree:
    """`kept` is ascending, and holds the root and the parent of each of its nodes."""
    places = {-1: -1} | {old: new for new, old in enumerate(kept)}
    return [replace(nodes[index], parent=places[nodes[index].parent]) for index in kept]


def likeliest_chain(nodes: DraftTree) -> DraftTree:
    path = [0]
    while children := [index for index, node in enumerate(nodes) if node.parent == path[-1]]:
        path.append(max(children, key=lambda index: nodes[index].survival))
    return pruned(nodes, path)


def as_draft(nodes: DraftTree, tensor: Callable[[Sequence[int]], Tensor]) -> Draft:
    tokens, parents = tensor([node.token for node in nodes]), [node.parent for node in nodes]
    depth = tree_depth(parents)
    return Draft.chain(tokens) if depth == len(nodes) - 1 else Draft.tree(tokens, tensor(parents), depth)
