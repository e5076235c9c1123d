"""Rejection sampling: decides which drafted tokens are accepted, and samples the recovered or the bonus token.

This module applies the sampling parameters, and picks each node's random numbers. The exact rules themselves are
described and implemented in `kernels/verify.py`.
"""

import torch
from torch import Tensor

from specalign.decoding.batch import RoundInputs
from specalign.decoding.draft import Draft
from specalign.decoding.finite import mark_non_finite
from specalign.decoding.random_numbers import ACCEPT, EMIT
from specalign.decoding.typical_acceptance import verify_typical
from specalign.kernels.path import KernelPath
from specalign.kernels.verify import choose_verifier, verify_on_host
from specalign.kernels.verify_inputs import VerifyInputs
from specalign.target.runner import ModelRunner

# The verification rules. The first two keep the target's distribution exactly, and differ only for a sampled chain.
BLOCK = "block"  # block verification, which tests a chain's prefixes as wholes
TOKEN = "token"  # standard speculative sampling, which accepts each token with probability min(1, p/q)
TYPICAL = "typical"  # Medusa's typical acceptance, which is lossy
RULES = (BLOCK, TOKEN, TYPICAL)


class RejectionSampler:
    """Verifies a batch of drafts against the target's logits, under one of `RULES`, without reading the device."""

    def __init__(self, target: ModelRunner, rule: str) -> None:
        self.rule = rule
        self._cache = target.cache
        self.verifier, self.kernel_path = choose_verifier(target.device)
        if target.reads_are_free and target.capture is None:  # a graph cannot hold Python
            self.verifier = verify_on_host
        if rule == TYPICAL:
            self.verifier = verify_typical
            self.kernel_path = KernelPath("pytorch", "typical acceptance, which is LOSSY")

    def __call__(self, inputs: RoundInputs, draft: Draft, logits: Tensor) -> Tensor:
        """Takes the target's logits [batch, nodes, vocabulary], and returns [batch, 2, nodes], padded with -1.

        A sequence's first row is its accepted path, and its second the token that follows each node of that path.
        """
        sampling = inputs.sampling
        if sampling.repetition_penalty != 1.0:
            logits = sampling.apply_repetition_penalty(logits, self._seen_tokens(inputs, draft))

        uniforms = None
        if inputs.uniforms is not None:
            # Nodes of the same depth can share their numbers, since at most one of them is on the accepted path.
            # Only padding can be deeper than the last level.
            levels = draft.node_depths().clamp(max=inputs.uniforms.shape[1] - 1)
            uniforms = inputs.uniforms[..., ACCEPT : EMIT + 1].gather(1, levels[..., None].expand(-1, -1, 2))

        verify_inputs = VerifyInputs(
            logits=logits,
            tokens=draft.tokens,
            parents=draft.parents,
            tree_mask=draft.tree_mask,
            temperature=sampling.temperature,
            uniforms=uniforms,
            floors=sampling.floors(logits),
            draft_logits=draft.logits,
            is_blockwise=self.rule == BLOCK,
        )
        return mark_non_finite(self.verifier(verify_inputs), logits)

    def _seen_tokens(self, inputs: RoundInputs, draft: Draft) -> Tensor:
        """Returns [batch, nodes, any]: at each node, the sequence so far and the drafted tokens that lead to the node.

        Padding repeats the anchor token, which is penalised anyway.
        """
        entries = torch.arange(inputs.slots.width or self._cache.capacity, device=inputs.lengths.device)
        history = self._cache.read_tokens(inputs.slots.indices, torch.minimum(entries, inputs.lengths[:, None]))
        on_path = torch.where(draft.ancestors(), draft.tokens[:, None], draft.tokens[:, None, :1])
        return torch.cat([history[:, None].expand(-1, on_path.shape[1], -1), on_path], dim=-1)
