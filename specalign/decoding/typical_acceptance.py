"""Implements Medusa's typical acceptance. It is LOSSY: sampled output does not have the target's distribution."""

from typing import NamedTuple

import torch
from torch import Tensor

from specalign.kernels.verify import VerifyInputs, draw, probabilities, verify_reference

# Medusa's defaults. A token passes if its probability is above min(_MAX_THRESHOLD, _THRESHOLD_SCALE * exp(-entropy)).
_MAX_THRESHOLD = 0.09
_THRESHOLD_SCALE = 0.3


class _Path(NamedTuple):
    """Holds a path from the root whose tokens all pass, and its probability under the target."""

    nodes: list[int]
    probability: float


def verify_typical(inputs: VerifyInputs) -> Tensor:
    """Accepts the longest path whose tokens the target finds likely enough, and samples a bonus token after it.

    The result has the layout of `verify_reference`'s. Greedy requests are verified exactly.
    """
    if inputs.uniforms is None:
        return verify_reference(inputs)

    target_probabilities = probabilities(inputs.logits, inputs.temperature, inputs.floors)
    negative_entropies = torch.xlogy(target_probabilities, target_probabilities).sum(-1)
    thresholds = (_THRESHOLD_SCALE * negative_entropies.exp()).clamp(max=_MAX_THRESHOLD)

    # A node's token is tested against the target's distribution at its parent.
    parents = inputs.parents.clamp(min=0)
    token_probabilities = target_probabilities[parents, inputs.tokens]
    passes = token_probabilities > thresholds[parents]
    path = _longest_passing_path(inputs.parents.tolist(), token_probabilities.tolist(), passes.tolist())

    last_node = path[-1:]
    bonus_token = draw(target_probabilities[last_node], inputs.uniforms[last_node, 1])
    tokens = inputs.tokens[path[1:]].tolist() + bonus_token.tolist()
    padding = [-1] * (len(target_probabilities) - len(path))
    return torch.tensor([path + padding, tokens + padding])


def _longest_passing_path(parents: list[int], token_probabilities: list[float], passes: list[bool]) -> list[int]:
    """Returns the longest path from the root whose nodes all pass. Of equally long paths, it takes the likeliest."""
    path_to_node = {0: _Path([0], 1.0)}
    for node, parent in enumerate(parents):
        if parent in path_to_node and passes[node]:
            prefix = path_to_node[parent]
            path_to_node[node] = _Path([*prefix.nodes, node], prefix.probability * token_probabilities[node])

    best = max(path_to_node.values(), key=lambda path: (len(path.nodes), path.probability))
    return best.nodes
