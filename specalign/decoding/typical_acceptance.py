"""Implements Medusa's typical acceptance. It is LOSSY: sampled output does not have the target's distribution."""

import torch
from torch import Tensor

from specalign.kernels.verify import draw, pack_paths, probabilities, reachable_nodes, verify_reference
from specalign.kernels.verify_inputs import VerifyInputs

# Medusa's defaults. A token passes if its probability is above min(_MAX_THRESHOLD, _THRESHOLD_SCALE * exp(-entropy)).
_MAX_THRESHOLD = 0.09
_THRESHOLD_SCALE = 0.3


def verify_typical(inputs: VerifyInputs) -> Tensor:
    """Accepts the longest path whose tokens the target finds likely enough, and samples a bonus token after it.

    The result has the layout of `verify_reference`'s. Greedy requests are verified exactly.
    """
    batch_size, num_nodes, vocab_size = inputs.logits.shape
    if inputs.uniforms is None or num_nodes == 1:
        return verify_reference(inputs)

    tree_mask = inputs.tree_mask
    if tree_mask is None:
        tree_mask = inputs.parents.new_ones((batch_size, num_nodes, num_nodes), dtype=torch.bool).tril()

    target_probabilities = probabilities(inputs.logits, inputs.temperature, inputs.floors)
    negative_entropies = torch.xlogy(target_probabilities, target_probabilities).sum(-1)
    thresholds = (_THRESHOLD_SCALE * negative_entropies.exp()).clamp(max=_MAX_THRESHOLD)

    # A node's token is tested against the target's distribution at its parent.
    sequences = torch.arange(batch_size, device=tree_mask.device)[:, None]
    parents = inputs.parents.clamp(min=0)
    tokens = inputs.tokens.clamp(0, vocab_size - 1)
    token_probabilities = target_probabilities[sequences, parents, tokens]
    passes = token_probabilities > thresholds.gather(1, parents)

    is_reachable = reachable_nodes(passes, inputs.parents, tree_mask)
    last_nodes = _end_of_best_path(is_reachable, token_probabilities, tree_mask)
    is_accepted = tree_mask[sequences, last_nodes][:, 0]
    bonus_tokens = draw(target_probabilities[sequences, last_nodes], inputs.uniforms[..., 1].gather(1, last_nodes))

    # An accepted token follows its parent. All other tokens go to the last node, where the bonus token replaces them.
    predecessors = torch.where(is_accepted & (inputs.parents >= 0), parents, last_nodes)
    next_tokens = tokens.scatter(1, predecessors, tokens).scatter(1, last_nodes, bonus_tokens)
    return pack_paths(is_accepted, next_tokens)


def _end_of_best_path(is_reachable: Tensor, token_probabilities: Tensor, tree_mask: Tensor) -> Tensor:
    """Returns the deepest reachable node, as [batch, 1]. Of equally deep nodes, it takes that of the likeliest path."""
    depths = tree_mask.sum(-1).masked_fill(~is_reachable, 0)
    is_deepest = depths == depths.amax(1, keepdim=True)

    # The root's token was not drafted, so it is left out.
    log_probabilities = token_probabilities[:, None, 1:].double().log()
    path_log_probabilities = log_probabilities.masked_fill(~tree_mask[:, :, 1:], 0.0).sum(-1)
    return path_log_probabilities.masked_fill(~is_deepest, -torch.inf).argmax(1, keepdim=True)
