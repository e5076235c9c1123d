"""Verifies a draft: from the target's logits over a draft tree to the tokens that a round emits.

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

import torch
from torch import Tensor

from specalign.kernels.path import KernelPath, triton_unsupported_reason
from specalign.kernels.verify_inputs import VerifyInputs

Verifier = Callable[[VerifyInputs], Tensor]
"""A version of the verification op. Each returns what `verify_reference` does."""


def probabilities(logits: Tensor, temperature: float, floors: Tensor | None = None) -> Tensor:
    """Computes the softmax of logits [rows, vocabulary] at a temperature, without the logits below `floors` [rows]."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if floors is not None:
        logits = logits.masked_fill(logits < floors[:, None], -torch.inf)
    # Subtracting the maximum first keeps a tiny temperature from overflowing.
    return ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)


def draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Samples one token from each row of `weights` [rows, vocabulary], by inverting its CDF at `uniforms` [rows].

    The weights need not sum to 1.
    """
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    thresholds = uniforms[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, thresholds, right=True)[:, 0]


def verify_reference(inputs: VerifyInputs) -> Tensor:
    """Verifies a draft tree, and returns an int64 tensor [2, nodes], padded with -1.

    Row 0 is the accepted path, as node indices from the root. Row 1 is the token that follows each of those nodes: the
    accepted draft tokens, and then the bonus or recovered token.
    """
    # Stacking makes this one read of the device.
    next_tokens, tokens, parents = torch.stack([_choose_next_tokens(inputs), inputs.tokens, inputs.parents]).tolist()

    # A parent comes before its children, so one pass over the nodes finds the whole path.
    path = [0]
    for node in range(1, len(tokens)):
        last_accepted = path[-1]
        if parents[node] == last_accepted and tokens[node] == next_tokens[last_accepted]:
            path.append(node)

    output_tokens = [next_tokens[node] for node in path]
    padding = [-1] * (len(tokens) - len(path))
    return torch.tensor([path + padding, output_tokens + padding])


def _choose_next_tokens(inputs: VerifyInputs) -> Tensor:
    """Chooses the token that follows each node, by the rule that fits the inputs. Returns [nodes]."""
    # Greedy.
    if inputs.uniforms is None:
        return inputs.logits.argmax(-1)

    # Sample and match.
    acceptance_uniforms, sampling_uniforms = inputs.uniforms.unbind(-1)
    p = probabilities(inputs.logits, inputs.temperature, inputs.floors)
    if inputs.draft_logits is None:
        return draw(p, sampling_uniforms)

    # A sampled chain. Every node but the last is followed by a draft token, which is accepted or rejected.
    q = probabilities(inputs.draft_logits, inputs.temperature)
    draft_tokens = inputs.tokens[1:, None]
    rule = _block_verification if inputs.is_blockwise else _token_verification
    is_accepted, residual = rule(p[:-1], q, draft_tokens, acceptance_uniforms[:-1])

    # Those nodes sample a recovered token from the residual, and the last node samples the bonus token from p. Where p
    # equals q up to rounding, the residual is empty, and p is the right distribution for the recovered token too.
    has_residual = residual.sum(-1, keepdim=True) > 0
    p[:-1] = torch.where(has_residual, residual, p[:-1])
    next_tokens = draw(p, sampling_uniforms)

    next_tokens[:-1] = torch.where(is_accepted, draft_tokens[:, 0], next_tokens[:-1])
    return next_tokens


def _token_verification(p: Tensor, q: Tensor, draft_tokens: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Accepts each draft token with probability min(1, p / q). The walk then stops at the first rejection.

    `p` and `q` are [draft length, vocabulary], `draft_tokens` is [draft length, 1], and `uniforms` is [draft length].
    Returns whether each token is accepted, and the unnormalised residual distribution at each position.
    """
    draft_p, draft_q = _draft_token_probabilities(p, q, draft_tokens)
    is_accepted = uniforms * draft_q < draft_p
    residual = (p - q).clamp(min=0)
    return is_accepted, residual


def _block_verification(p: Tensor, q: Tensor, draft_tokens: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Tests every prefix of the draft, and accepts the longest that passes. The shapes are `_token_verification`'s.

    A prefix has the weight w = min(1, w' * p / q), where p and q are those of its last token, and w' is the weight of
    the prefix without that token. The residual after a prefix is max(w * p - q, 0). If that sums to m, the prefix
    passes with probability m / (m + 1 - w). The whole draft passes with probability w.
    """
    draft_p, draft_q = _draft_token_probabilities(p, q, draft_tokens)
    weights = _prefix_weights(draft_p / draft_q)  # [draft length + 1], starting with the empty prefix
    residual = (weights[:-1, None] * p - q).clamp(min=0)

    # The empty prefix needs no test. For the whole draft, taking m = w makes the probability w.
    residual_masses = torch.cat([residual.sum(-1)[1:], weights[-1:]])
    prefix_passes = uniforms * (residual_masses + (1 - weights[1:])) < residual_masses

    # A token is accepted if the prefix that ends with it passes, or any longer one does.
    is_accepted = prefix_passes.flip(0).cumsum(0).flip(0) > 0
    return is_accepted, residual


def _draft_token_probabilities(p: Tensor, q: Tensor, draft_tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the probability that the target gives to each draft token, and the one that the drafter gave."""
    draft_p = p.gather(1, draft_tokens)[:, 0]
    draft_q = q.gather(1, draft_tokens)[:, 0]
    return draft_p, draft_q


def _prefix_weights(ratios: Tensor) -> Tensor:
    """Computes block verification's weight for every prefix, from each draft token's p / q."""
    weights = [ratios.new_ones(())]
    for ratio in ratios:
        weights.append((weights[-1] * ratio).clamp(max=1))
    return torch.stack(weights)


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
    """Returns whether the Triton kernels match the reference on a random chain of two draft tokens."""
    from specalign.kernels.verify_triton import verify_fused

    num_nodes = 3
    vocab_size = 40
    generator = torch.Generator().manual_seed(0)
    logits, draft_logits = torch.randn(2 * num_nodes - 1, vocab_size, generator=generator).split(num_nodes)
    uniforms = torch.rand(num_nodes, 2, generator=generator)
    root = torch.zeros(1, dtype=torch.long)
    tokens = torch.cat([root, logits[:-1].argmax(-1)])
    parents = torch.arange(-1, num_nodes - 1, device=device)

    greedy = VerifyInputs(logits.to(device), tokens.to(device), parents)
    sampled = replace(greedy, temperature=1.0, uniforms=uniforms.to(device), draft_logits=draft_logits.to(device))
    blockwise = replace(sampled, is_blockwise=True)
    return all(verify_fused(case).tolist() == verify_reference(case).tolist() for case in (greedy, sampled, blockwise))
