"""Drafts by filling a fixed tree with the Medusa heads' top candidates."""

import heapq
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from specalign.decoding.draft import Draft
from specalign.decoding.proposer import ExpansionPolicy, Proposer
from specalign.decoding.sampling import Sampler
from specalign.decoding.shapes import DraftShape
from specalign.drafters.methods.medusa.config import ACCURACIES_KEY, TOP_K
from specalign.drafters.methods.medusa.model import Medusa
from specalign.kernels.graphs import Graphs, Tensors
from specalign.target.hidden_states import FINAL_LAYER_ID, HiddenStates
from specalign.target.packed_cache import PackedCacheView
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
    draft: Draft  # its tokens are placeholders


class MedusaProposer(Proposer):
    """Runs the heads once a round, on the target's newest hidden state."""

    aux_layer_ids = Medusa.aux_layer_ids
    drafts_trees = True
    can_sample_chains = False

    def __init__(self, module: Medusa, target: ModelRunner) -> None:
        self.module = module
        self.max_depth = len(module.blocks)
        self.cost_key = module.config

        self._to_tensor = target.tensor
        self._graphs = Graphs(target.capture)
        self._top_k = min(TOP_K, module.config["truncated_vocab_size"])
        self._templates: dict[DraftShape, _DraftTemplate] = {}

    def start(self, prompt: list[int], hidden_states: HiddenStates, sampler: Sampler) -> None:
        """Does nothing, since the heads keep no state between rounds."""

    def propose(
        self,
        token_ids: list[int],
        hidden_states: HiddenStates,
        shape: DraftShape,
        expansion_policy: ExpansionPolicy | None = None,
    ) -> Draft:
        if shape not in self._templates:
            self._templates[shape] = self._make_template(shape)

        final_state = hidden_states[FINAL_LAYER_ID][-1:]
        with_confidences = expansion_policy is not None
        outputs = self._graphs.run(self._run_heads, final_state, shape, with_confidences)
        drafted_tokens = outputs[0]
        confidences = outputs[1] if with_confidences else None

        anchor = self._to_tensor(token_ids[-1:])
        tokens = torch.cat([anchor, drafted_tokens])
        return replace(self._templates[shape].draft, tokens=tokens, confidences=confidences)

    def fork(self, kv_cache: PackedCacheView) -> Proposer:
        return self

    def _run_heads(self, final_state: Tensor, shape: DraftShape, with_confidences: bool) -> Tensors:
        """Returns the drafted nodes' tokens [nodes - 1], and if asked the heads' probabilities for them."""
        candidate_indices = self._templates[shape].candidate_indices
        logits = self.module.logits(final_state, num_heads=shape.depth)
        candidates = logits.topk(self._top_k).indices  # [heads, top k], as ids in the draft vocabulary

        tokens = candidates.flatten()[candidate_indices]
        if self.module.token_map is not None:
            tokens = self.module.token_map[tokens]
        if not with_confidences:
            return (tokens,)

        candidate_probabilities = logits.float().softmax(-1).gather(1, candidates)
        return tokens, candidate_probabilities.flatten()[candidate_indices]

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

        parents = self._to_tensor(parent_indices)
        placeholders = torch.zeros_like(parents)
        draft = Draft.tree(placeholders, parents, shape.depth) if shape.is_tree else Draft.chain(placeholders)
        return _DraftTemplate(self._to_tensor(candidate_indices), draft)
