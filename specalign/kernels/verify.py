"""Verifies a batch of drafts: from the target's logits over each draft tree to the tokens that a round emits.

Verification has two steps. First, every node chooses the token that follows it. Then we walk down from the root, for as
long as the chosen token is a child of the current node. The tokens chosen along that path are the round's output, and
they follow the target's distribution exactly. The last of them matches no child. It is the **bonus token** if the path
ends at a leaf, and the **recovered token** if it replaces a rejected draft token.

With p for the target's distribution at a node, and q for the drafter's, a node chooses by one of four rules:

- **Greedy.** It takes the argmax of p.
- **Sample and match**, for a draft that was not sampled, such as a top-k tree. It samples from p, and a child is
  accepted if it holds that token. This is exact for any tree.
- **Token verification**, the standard rule for a chain sampled from q. It accepts the drafted token with probability
  min(1, p / q). Otherwise it samples the recovered token from the residual, max(p - q, 0). The last node samples the
  bonus token from p.
- **Block verification** (Sun et al., 2024), for the same chains. It tests whole prefixes, so that a likely token can
  make up for an unlikely one before it, and it accepts at least as many tokens on average. See `_block_verification`.

This file is the PyTorch reference. verify_triton.py is the fused version for CUDA.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from specalign.kernels.path import KernelPath, triton_unsupported_reason
from specalign.kernels.verify_inputs import VerifyInputs

Verifier = Callable[[VerifyInputs], Tensor]
"""A version of the verification op. Each returns what `verify_reference` does."""


def probabilities(logits: Tensor, temperature: float, floors: Tensor | None = None) -> Tensor:
    """Computes the softmax of logits [..., vocabulary] at a temperature, without the logits below `floors` [...]."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if floors is not None:
        logits = logits.masked_fill(logits < floors[..., None], -torch.inf)
    # Subtracting the maximum first keeps a tiny temperature from overflowing.
    return ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)


def draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Samples one token from each row of `weights` [..., vocabulary], by inverting its CDF at `uniforms` [...].

    The weights need not sum to 1. The token is within the vocabulary even if they are NaN.
    """
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    thresholds = uniforms[..., None] * cumulative[..., -1:]
    tokens = torch.searchsorted(cumulative, thresholds.contiguous(), right=True)[..., 0]
    return tokens.clamp(max=weights.shape[-1] - 1)


def verify_reference(inputs: VerifyInputs) -> Tensor:
    """Verifies a batch of draft trees, and returns int64 [batch, 2, nodes] on their device, padded with -1.

    A sequence's row 0 is the accepted path, as node indices from the root. Row 1 is the token that follows each of
    those nodes: the accepted draft tokens, and then the bonus or recovered token.
    """
    next_tokens = _choose_next_tokens(inputs)
    if next_tokens.shape[1] == 1:
        return torch.stack([torch.zeros_like(next_tokens), next_tokens], dim=1)
    if inputs.tree_mask is None:
        return _walk_chains(inputs, next_tokens)
    return _walk_trees(inputs, inputs.tree_mask, next_tokens)


def verify_on_host(inputs: VerifyInputs) -> Tensor:
    """Returns what `verify_reference` does, for a CPU. A greedy walk is far faster there in Python than in tensors."""
    if inputs.uniforms is not None or inputs.logits.dtype is not torch.float32:
        return verify_reference(inputs)

    next_tokens = inputs.logits.numpy().argmax(-1)
    result = np.full((len(next_tokens), 2, next_tokens.shape[1]), -1, dtype=np.int64)
    rows = zip(next_tokens.tolist(), inputs.tokens.tolist(), inputs.parents.tolist(), strict=True)
    for row, (chosen, tokens, parents) in enumerate(rows):
        # A parent comes before its children, so one pass finds the whole path.
        path = [0]
        for node, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
            if parent == path[-1] and token == chosen[parent]:
                path.append(node)
        result[row, :, : len(path)] = (path, [chosen[node] for node in path])
    return torch.from_numpy(result)


def _walk_chains(inputs: VerifyInputs, next_tokens: Tensor) -> Tensor:
    """Accepts each chain up to the first node that is padding, or is not the token that its parent chose."""
    is_mismatch = (inputs.tokens[:, 1:] != next_tokens[:, :-1]) | (inputs.parents[:, 1:] < 0)
    is_rejected = is_mismatch.cummax(1).values

    nodes = torch.arange(next_tokens.shape[1], device=next_tokens.device)
    result = torch.stack([nodes.expand_as(next_tokens), next_tokens], dim=1)
    result[:, :, 1:].masked_fill_(is_rejected[:, None], -1)
    return result


def _walk_trees(inputs: VerifyInputs, tree_mask: Tensor, next_tokens: Tensor) -> Tensor:
    """Accepts the nodes that hold the token that their parent chose, if all their ancestors do too."""
    parents = inputs.parents
    is_match = inputs.tokens == next_tokens.gather(1, parents.clamp(min=0))

    # Of several siblings that hold the chosen token, only the first counts.
    is_earlier_sibling = (parents[:, :, None] == parents[:, None, :]).tril(-1)
    is_duplicate = (is_earlier_sibling & is_match[:, None, :]).any(-1)

    is_accepted = reachable_nodes(is_match & ~is_duplicate, parents, tree_mask)
    return pack_paths(is_accepted, next_tokens)


def reachable_nodes(passes: Tensor, parents: Tensor, tree_mask: Tensor) -> Tensor:
    """Marks the nodes that a walk from the root can reach, if it enters only those that `passes` [batch, nodes] marks.

    The root is always reached, and padding never is.
    """
    is_root = torch.arange(parents.shape[1], device=parents.device) == 0
    is_real = is_root | (parents >= 0)
    # A child of padding is ruled out here, because its row of the tree mask may derive from the padding's.
    has_real_parent = is_real.gather(1, parents.clamp(min=0))
    is_blocked = ~(is_root | (passes & is_real & has_real_parent))

    has_blocked_ancestor = (tree_mask & is_blocked[:, None, :]).any(-1)
    return ~(is_blocked | has_blocked_ancestor)


def pack_paths(is_accepted: Tensor, next_tokens: Tensor) -> Tensor:
    """Builds a verifier's result from the accepted nodes and the token that follows each, both [batch, nodes]."""
    # A parent comes before its children, so a stable sort leaves the accepted nodes in the order of the path.
    is_unused, path = (~is_accepted).to(torch.uint8).sort(dim=1, stable=True)
    result = torch.stack([path, next_tokens.gather(1, path)], dim=1)
    return result.masked_fill(is_unused.bool()[:, None], -1)


def _choose_next_tokens(inputs: VerifyInputs) -> Tensor:
    """Chooses the token that follows each node, by the rule that fits the inputs. Returns [batch, nodes]."""
    # Greedy.
    if inputs.uniforms is None:
        return inputs.logits.argmax(-1)

    # Sample and match.
    _, num_nodes, vocab_size = inputs.logits.shape
    acceptance_uniforms, sampling_uniforms = inputs.uniforms.unbind(-1)
    p = probabilities(inputs.logits, inputs.temperature, inputs.floors)
    if inputs.draft_logits is None or num_nodes == 1:
        return draw(p, sampling_uniforms)

    # Sampled chains. Every node but a chain's last is followed by a draft token, which is accepted or rejected.
    q = probabilities(inputs.draft_logits, inputs.temperature)
    draft_tokens = inputs.tokens[:, 1:].clamp(0, vocab_size - 1)
    is_drafted = inputs.parents[:, 1:] >= 0
    rule = _block_verification if inputs.is_blockwise else _token_verification
    is_accepted, residual = rule(p[:, :-1], q, draft_tokens, is_drafted, acceptance_uniforms[:, :-1])

    # Those nodes sample a recovered token from the residual, and the last node samples the bonus token from p. Where p
    # equals q up to rounding, the residual is empty, and p is the right distribution for the recovered token too.
    has_residual = is_drafted & (residual.sum(-1) > 0)
    p[:, :-1] = torch.where(has_residual[..., None], residual, p[:, :-1])
    next_tokens = draw(p, sampling_uniforms)

    next_tokens[:, :-1] = torch.where(is_accepted, draft_tokens, next_tokens[:, :-1])
    return next_tokens


def _token_verification(
    p: Tensor, q: Tensor, draft_tokens: Tensor, is_drafted: Tensor, uniforms: Tensor
) -> tuple[Tensor, Tensor]:
    """Accepts each draft token with probability min(1, p / q). The walk then stops at the first rejection.

    `p` and `q` are [batch, draft length, vocabulary], and the rest [batch, draft length]. `is_drafted` is False at
    padding. Returns whether each token is accepted, and the unnormalised residual distribution at each position.
    """
    draft_p, draft_q = _draft_token_probabilities(p, q, draft_tokens)
    is_accepted = is_drafted & (uniforms * draft_q < draft_p)
    residual = (p - q).clamp_(min=0)
    return is_accepted, residual


def _block_verification(
    p: Tensor, q: Tensor, draft_tokens: Tensor, is_drafted: Tensor, uniforms: Tensor
) -> tuple[Tensor, Tensor]:
    """Tests every prefix of the draft, and accepts the longest that passes. The shapes are `_token_verification`'s.

    A prefix has the weight w = min(1, w' * p / q), where p and q are those of its last token, and w' is the weight of
    the prefix without that token. The residual after a prefix is max(w * p - q, 0). If that sums to m, the prefix
    passes with probability m / (m + 1 - w). The whole draft passes with probability w.
    """
    draft_p, draft_q = _draft_token_probabilities(p, q, draft_tokens)
    weights = _prefix_weights(draft_p / draft_q)  # [batch, draft length + 1], starting with the empty prefix
    residual = (weights[:, :-1, None] * p - q).clamp_(min=0)

    # The empty prefix needs no test. For the whole draft, taking m = w makes the probability w.
    is_proper_prefix = pad(is_drafted, (0, 1))
    residual_masses = torch.where(is_proper_prefix, pad(residual.sum(-1), (0, 1)), weights)[:, 1:]
    prefix_passes = is_drafted & (uniforms * (residual_masses + (1 - weights[:, 1:])) < residual_masses)

    # A token is accepted if the prefix that ends with it passes, or any longer one does.
    is_accepted = prefix_passes.flip(1).cumsum(1).flip(1) > 0
    return is_accepted, residual


def _draft_token_probabilities(p: Tensor, q: Tensor, draft_tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the probability that the target gives to each draft token, and the one that the drafter gave."""
    indices = draft_tokens[..., None]
    draft_p = p.gather(-1, indices)[..., 0]
    draft_q = q.gather(-1, indices)[..., 0]
    return draft_p, draft_q


def _prefix_weights(ratios: Tensor) -> Tensor:
    """Computes block verification's weight for every prefix, from each draft token's p / q [batch, draft length].

    Capping a running product at 1 after every factor is the same as dividing it by its running maximum.
    """
    log_ratios = ratios.clamp(max=torch.finfo(ratios.dtype).max).double().log()
    log_products = pad(log_ratios, (1, 0)).cumsum(1)
    log_weights = log_products - log_products.cummax(1).values
    return log_weights.exp().to(ratios.dtype)


@functools.cache
def choose_verifier(device: torch.device) -> tuple[Verifier, KernelPath]:
    """Returns the fastest version of the op that works on this device, and its name."""
    if device.type != "cuda":
        return verify_reference, KernelPath("pytorch", "the fused kernel needs CUDA")
    if unsupported_reason := triton_unsupported_reason(lambda: fused_agrees(device)):
        return verify_reference, KernelPath("pytorch", unsupported_reason)

    from specalign.kernels.verify_triton import verify_fused

    return verify_fused, KernelPath("triton")


def fused_agrees(device: torch.device) -> bool:
    """Returns whether the Triton kernels match the reference on random padded batches, under every rule."""
    from specalign.kernels.verify_triton import BLOCK_SIZE, verify_fused

    batch_size = 3
    num_nodes = 4
    vocab_size = 2 * BLOCK_SIZE + 16
    generator = torch.Generator().manual_seed(0)

    # Each block of the vocabulary has one likely token. The others are so unlikely that rounding decides no draw.
    likely_tokens = torch.tensor([5, BLOCK_SIZE + 7, vocab_size - 1])
    both_logits = torch.full((2, batch_size, num_nodes, vocab_size), -30.0)
    both_logits[..., likely_tokens] = torch.randn(2, batch_size, num_nodes, len(likely_tokens), generator=generator)
    logits, draft_logits = both_logits
    uniforms = torch.rand(batch_size, num_nodes, 2, generator=generator)

    # Token verification rejects the first chain's first token, and block verification accepts that whole chain.
    draft_logits[0, 0] = 4 * logits[0, 0]
    uniforms[0, :3, 0] = torch.tensor([0.99, 0.5, 0.0])
    # The last sequence samples a token that the floors remove.
    logits[-1, 0, likely_tokens] = torch.tensor([1.0, 0.5, 0.0])
    uniforms[-1, 0, 1] = 0.99

    logits = logits.to(device)
    draft_logits = draft_logits.to(device)
    uniforms = uniforms.to(device)
    best_tokens = logits.argmax(-1)

    chain_parents = torch.tensor([[-1, 0, 1, 2], [-1, 0, 1, -1], [-1, -1, -1, -1]], device=device)
    greedy = VerifyInputs(logits, best_tokens.roll(1, dims=1), chain_parents)
    sampled = replace(greedy, temperature=1.0, uniforms=uniforms, draft_logits=draft_logits[:, :-1])
    blockwise = replace(sampled, is_blockwise=True, floors=logits.topk(2).values[..., -1])

    # Node 1 is padding, and nodes 2 and 3 are siblings that hold the same token.
    tree_parents = torch.tensor([[-1, -1, 0, 0]] * batch_size, device=device)
    tree_mask = torch.eye(num_nodes, dtype=torch.bool, device=device).repeat(batch_size, 1, 1)
    tree_mask[:, :, 0] = True
    greedy_tree = VerifyInputs(logits, best_tokens[:, :1].repeat(1, num_nodes), tree_parents, tree_mask)
    sampled_tree = replace(greedy_tree, temperature=1.0, uniforms=uniforms)

    cases = [greedy, sampled, blockwise, greedy_tree, sampled_tree]
    return all(torch.equal(verify_fused(case), verify_reference(case)) for case in cases)
