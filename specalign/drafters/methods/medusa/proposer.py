"""Drafts by filling a fixed tree with the Medusa heads' top candidates."""

import heapq
from dataclasses import dataclass

import torch
from torch import Tensor

from specalign.decoding.draft import Draft
from specalign.decoding.proposer import DraftRequest, Proposer
from specalign.decoding.shapes import DraftShape
from specalign.drafters.methods.medusa.config import ACCURACIES_KEY, TOP_K
from specalign.drafters.methods.medusa.model import Medusa
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.runner import ModelRunner

# Names a node by the rank that it takes from each head: (0, 2) is head 0's best candidate, then head 1's third best.
RankPath = tuple[int, ...]
_ROOT: RankPath = ()


def best_tree(accuracies: list[list[float]], num_nodes: int) -> list[RankPath]:
    """Returns the `num_nodes` nodes that are likeliest to be accepted, with parents before their children.

    `accuracies` is [heads, ranks]. A node's acceptance probability is the product of the accuracies along its path.
    """
    paths: list[RankPath] = []
    # heapq pops the smallest entry, so the probabilities are negated.
    frontier = [(-1.0, _ROOT)]
    while frontier and len(paths) <= num_nodes:
        negated_probability, path = heapq.heappop(frontier)
        paths.append(path)

        depth = len(path)
        if depth < len(accuracies):
            for rank, accuracy in enumerate(accuracies[depth]):
                heapq.heappush(frontier, (negated_probability * accuracy, (*path, rank)))

    return paths[1:]  # without the root


@dataclass(frozen=True)
class _DraftTemplate:
    """Holds the parts of a draft that depend only on its shape."""

    candidate_indices: Tensor  # [nodes - 1]: each drafted node's index in the flattened candidates [heads, top k]
    draft: Draft  # for one sequence; its tokens are placeholders


class MedusaProposer(Proposer):
    """Runs the heads once a round, on the target's newest hidden state of each sequence."""

    aux_layer_ids = Medusa.aux_layer_ids
    drafts_trees = True
    can_sample_chains = False

    def __init__(self, module: Medusa, target: ModelRunner) -> None:
        self.module = module
        self.max_depth = len(module.blocks)
        self.cost_key = module.config

        self._to_tensor = target.tensor
        self._top_k = min(TOP_K, module.config["truncated_vocab_size"])
        self._templates: dict[DraftShape, _DraftTemplate] = {}

    def propose(self, request: DraftRequest) -> Draft:
        shape = request.shape
        if shape not in self._templates:
            self._templates[shape] = self._make_template(shape)
        template = self._templates[shape]

        logits = self.module.logits(request.new.hidden_states[FINAL_LAYER_ID][:, 0], num_heads=shape.depth)
        candidates = logits.topk(self._top_k).indices  # [batch, heads, top k], as ids in the draft vocabulary
        drafted = candidates.flatten(1)[:, template.candidate_indices]
        if self.module.token_map is not None:
            drafted = self.module.token_map[drafted]

        confidences = None
        if request.needs_confidences:
            confidences = logits.float().softmax(-1).gather(2, candidates).flatten(1)[:, template.candidate_indices]

        tokens = torch.cat([request.anchors[:, None], drafted], dim=1)
        tree_mask = template.draft.tree_mask
        if tree_mask is not None:
            tree_mask = tree_mask.expand(len(tokens), -1, -1)
        return Draft(tokens, template.draft.parents.expand_as(tokens), tree_mask, confidences=confidences)

    def _make_template(self, shape: DraftShape) -> _DraftTemplate:
        num_ranks = self._top_k if shape.is_tree else 1
        accuracies = [by_rank[:num_ranks] for by_rank in self.module.config[ACCURACIES_KEY][: shape.depth]]
        paths = best_tree(accuracies, shape.num_nodes)

        nodes = [_ROOT, *paths]
        parent_indices = [-1]  # the root is the anchor, and has no parent
        candidate_indices = []
        for path in paths:
            head_index = len(path) - 1
            rank = path[-1]
            candidate_indices.append(head_index * self._top_k + rank)
            parent_indices.append(nodes.index(path[:-1]))

        parents = self._to_tensor([parent_indices])
        placeholders = torch.zeros_like(parents)
        draft = Draft.tree(placeholders, parents, shape.depth) if shape.is_tree else Draft.chain(placeholders)
        return _DraftTemplate(self._to_tensor(candidate_indices), draft)
