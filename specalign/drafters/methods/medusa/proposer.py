"""One pass over the heads fills a fixed tree with their best guesses."""

import heapq
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from specalign.decoding.draft import Draft, ExpansionPolicy, Proposer
from specalign.decoding.sampling import Sampler
from specalign.decoding.shapes import DraftShape
from specalign.drafters.formats.portable import PortableWeights, load_for_drafting
from specalign.drafters.methods.medusa.model import NUM_RANKS, Medusa, require_target
from specalign.kernels.graphs import Graphs, Tensors
from specalign.target.hidden_states import FINAL_LAYER_ID, HiddenStates
from specalign.target.pool import PoolLine
from specalign.target.runner import ModelRunner


def best_tree(accuracies: list[list[float]], num_nodes: int) -> list[tuple[int, ...]]:
    """The nodes likeliest to be accepted, each as the ranks on its path; parents come before their children."""
    nodes: list[tuple[int, ...]] = []
    frontier: list[tuple[float, tuple[int, ...]]] = [(-1.0, ())]
    while frontier and len(nodes) <= num_nodes:
        negative_value, path = heapq.heappop(frontier)
        nodes.append(path)
        for rank, accuracy in enumerate(accuracies[len(path)] if len(path) < len(accuracies) else ()):
            heapq.heappush(frontier, (negative_value * accuracy, (*path, rank)))
    return nodes[1:]


class MedusaProposer(Proposer):
    aux_layer_ids = Medusa.aux_layer_ids
    drafts_trees, can_sample_chains = True, False

    def __init__(self, module: Medusa, target: ModelRunner) -> None:
        self.module, self._tensor, self._graphs = module, target.tensor, Graphs(target.capture)
        self.max_depth, self.cost_key = len(module.blocks), module.config
        self._num_ranks = min(NUM_RANKS, module.config["truncated_vocab_size"])
        self._layouts: dict[DraftShape, tuple[Tensor, Draft]] = {}

    def start(self, prompt: list[int], hidden_states: HiddenStates, sampler: Sampler) -> None:
        """The heads keep no state."""

    def propose(
        self,
        sequence: list[int],
        hidden_states: HiddenStates,
        shape: DraftShape,
        expansion_policy: ExpansionPolicy | None = None,
    ) -> Draft:
        if shape not in self._layouts:
            self._layouts[shape] = self._layout(shape)
        guesses, *confidences = self._graphs.run(
            self._guess, hidden_states[FINAL_LAYER_ID][-1:], shape, expansion_policy is not None
        )
        tokens = torch.cat([self._tensor(sequence[-1:]), guesses])
        return replace(self._layouts[shape][1], tokens=tokens, confidences=confidences[0] if expansion_policy else None)

    def fork(self, line: PoolLine) -> Proposer:
        return self

    def _guess(self, final: Tensor, shape: DraftShape, with_confidences: bool) -> Tensors:
        logits, slots = self.module.logits(final, shape.depth), self._layouts[shape][0]
        best = logits.topk(self._num_ranks).indices
        guesses = best.flatten()[slots]
        tokens = guesses if self.module.token_map is None else self.module.token_map[guesses]
        return (tokens, logits.float().softmax(-1).gather(1, best).flatten()[slots]) if with_confidences else (tokens,)

    def _layout(self, shape: DraftShape) -> tuple[Tensor, Draft]:
        """Each node's place among the heads' guesses, and the draft with its tokens still blank."""
        num_ranks = self._num_ranks if shape.is_tree else 1
        paths = best_tree(
            [head[:num_ranks] for head in self.module.config["head_accuracies"][: shape.depth]], shape.num_nodes
        )
        slots = self._tensor([(len(path) - 1) * self._num_ranks + path[-1] for path in paths])
        parents = self._tensor([-1] + [[(), *paths].index(path[:-1]) for path in paths])
        blank = torch.zeros_like(parents)
        return slots, Draft.tree(blank, parents, shape.depth) if shape.is_tree else Draft.chain(blank)


def from_weights(weights: PortableWeights, folder: Path, target: ModelRunner) -> MedusaProposer:
    config, tensors = weights
    require_target(folder, config, target.vocab_size, target.head.hidden_size)
    with torch.device("meta"):
        module = Medusa(config)
    load_for_drafting(module, tensors, folder, target)
    return MedusaProposer(module, target)
