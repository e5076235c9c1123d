"""Verification: from the target's logits over a draft tree to the tokens that a round emits.

Each node picks the token that follows it, distributed exactly as the target's own. The round walks down from the
root for as long as the picked token is a child.

- With no draft distribution the pick is a plain draw (sample-and-match), which is exact for any tree.
- For a sampled chain it is the drafted token with probability min(1, p/q), and otherwise a draw from (p - q)+.
- Block verification (Sun et al., 2024) judges a sampled chain as a whole, so that a likely token can make up for an
  unlikely one before it. Each prefix has a weight u = min(1, u' p/q), u' being that of the prefix before. The longest
  prefix that passes its own test is kept, and the next token is a draw from (u p - q)+.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from specalign.kernels.path import KernelPath, triton_unsupported_reason


@dataclass(frozen=True)
class VerifyInputs:
    logits: Tensor  # [nodes, vocabulary]
    tokens: Tensor  # [nodes]; node 0 is the root
    parents: Tensor  # [nodes]; -1 for the root, and a parent comes before its children
    temperature: float = 0.0
    uniforms: Tensor | None = None  # [nodes, 2] in [0, 1): the acceptance test, then the draw. None when greedy.
    floors: Tensor | None = None  # [nodes]; top-k and top-p drop the logits below these
    draft_logits: Tensor | None = None  # [nodes - 1, vocabulary]; row i drew node i + 1, at `temperature`
    is_blockwise: bool = False


# Returns int64 [2, nodes], padded with -1: the accepted path from the root, and the token picked at each of its nodes.
Verifier = Callable[[VerifyInputs], Tensor]


def probabilities(logits: Tensor, temperature: float, floors: Tensor | None = None) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if floors is not None:
        logits = logits.masked_fill(logits < floors[:, None], -torch.inf)
    # Subtracting first keeps a tiny temperature from overflowing.
    return ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)


def draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """One index a row of `weights` [rows, vocabulary], by inverting the cumulative sum at `uniforms` [rows]."""
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)[:, 0]


def verify_reference(inputs: VerifyInputs) -> Tensor:
    picks, tokens, parents = torch.stack([_picks(inputs), inputs.tokens, inputs.parents]).tolist()
    path = [0]
    for node in range(1, len(tokens)):
        if parents[node] == path[-1] and tokens[node] == picks[path[-1]]:
            path.append(node)
    padding = [-1] * (len(tokens) - len(path))
    return torch.tensor([path + padding, [picks[node] for node in path] + padding])


def _picks(inputs: VerifyInputs) -> Tensor:
    if inputs.uniforms is None:
        return inputs.logits.argmax(-1)
    tests, draws = inputs.uniforms.unbind(-1)
    p = probabilities(inputs.logits, inputs.temperature, inputs.floors)
    if inputs.draft_logits is None:
        return draw(p, draws)
    q = probabilities(inputs.draft_logits, inputs.temperature)
    drafted = inputs.tokens[1:, None]
    own_p, own_q = p.gather(1, drafted)[:, 0], q.gather(1, drafted)[:, 0]
    if inputs.is_blockwise:
        weights = _prefix_weights(own_p / own_q)
        residual = (weights[:-1, None] * p[:-1] - q).clamp(min=0)
        masses = torch.cat([residual.sum(-1)[1:], weights[-1:]])
        passed = tests[:-1] * (masses + (1 - weights[1:])) < masses
        accepted = passed.flip(0).cumsum(0).flip(0) > 0
    else:
        accepted, residual = tests[:-1] * own_q < own_p, (p[:-1] - q).clamp(min=0)
    # Where p equals q up to rounding there is no residual, and p itself is the right thing to draw from.
    p[:-1] = torch.where(residual.sum(-1, keepdim=True) > 0, residual, p[:-1])
    picks = draw(p, draws)
    picks[:-1] = torch.where(accepted, drafted[:, 0], picks[:-1])
    return picks


def _prefix_weights(ratios: Tensor) -> Tensor:
    weights = [ratios.new_ones(())]
    for ratio in ratios:
        weights.append((weights[-1] * ratio).clamp(max=1))
    return torch.stack(weights)


@functools.cache
def choose_verifier(device: torch.device) -> tuple[Verifier, KernelPath]:
    if device.type != "cuda":
        return verify_reference, KernelPath("pytorch", "the fused kernel needs CUDA")
    if unsupported_reason := triton_unsupported_reason(lambda: fused_agrees(device)):
        return verify_reference, KernelPath("pytorch", unsupported_reason)
    from specalign.kernels.verify_triton import verify_fused

    return verify_fused, KernelPath("triton")


def fused_agrees(device: torch.device) -> bool:
    from specalign.kernels.verify_triton import verify_fused

    generator = torch.Generator().manual_seed(0)
    logits, uniforms = torch.randn(5, 40, generator=generator), torch.rand(3, 2, generator=generator)
    tokens = torch.cat([torch.zeros(1, dtype=torch.long), logits[:2].argmax(-1)])
    greedy = VerifyInputs(logits[:3].to(device), tokens.to(device), torch.arange(-1, 2, device=device))
    sampled = replace(greedy, temperature=1.0, uniforms=uniforms.to(device), draft_logits=logits[3:].to(device))
    cases = greedy, sampled, replace(sampled, is_blockwise=True)
    return all(verify_fused(case).tolist() == verify_reference(case).tolist() for case in cases)
