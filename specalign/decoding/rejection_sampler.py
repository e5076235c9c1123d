"""Rejection sampling: decides which drafted tokens are accepted, and samples the recovered or the bonus token.

This module prepares the inputs, and reads the results back from the device. The exact rules themselves are described
and implemented in `kernels/verify.py`.
"""

import torch
from torch import Tensor

from specalign.decoding.draft import Draft, VerifyResult, tree_depth
from specalign.decoding.sequence import Sequence
from specalign.decoding.typical_acceptance import verify_typical
from specalign.kernels.graphs import Graphs, Tensors
from specalign.kernels.path import KernelPath
from specalign.kernels.verify import VerifyInputs, choose_verifier, verify_reference
from specalign.target.runner import ModelRunner

# The verification rules. The first two keep the target's distribution exactly, and differ only for a sampled chain.
BLOCK = "block"  # block verification, which tests a chain's prefixes as wholes
TOKEN = "token"  # standard speculative sampling, which accepts each token with probability min(1, p/q)
TYPICAL = "typical"  # Medusa's typical acceptance, which is lossy
RULES = (BLOCK, TOKEN, TYPICAL)


class RejectionSampler:
    """Verifies a batch of drafts against the target's logits, under one of `RULES`."""

    def __init__(self, target: ModelRunner, rule: str) -> None:
        self.rule = rule
        self._to_device = target.tensor
        self.verifier, self.kernel_path = choose_verifier(target.device)
        if rule == TYPICAL:
            self.verifier = verify_typical
            self.kernel_path = KernelPath("pytorch", "typical acceptance, which is LOSSY")

        # The PyTorch verifiers walk the tree on the host, so only the fused kernel can be captured in a CUDA graph.
        walks_on_host = self.verifier in (verify_reference, verify_typical)
        self._graphs = Graphs(None if walks_on_host else target.capture)

    def __call__(self, sequences: list[Sequence], drafts: list[Draft], logits: list[Tensor]) -> list[VerifyResult]:
        """Returns each draft's result. `logits` has the target's logits [nodes, vocabulary] for each draft."""
        device_results = [
            self._verify(sequence, draft, target_logits)
            for sequence, draft, target_logits in zip(sequences, drafts, logits, strict=True)
        ]
        # With the fused kernel, and a shape that ignores confidences, this is a round's only read of the device.
        paths, tokens, parents = torch.cat(device_results, dim=1).tolist()

        results = []
        start = 0
        for draft in drafts:
            end = start + len(draft.tokens)
            path = [node for node in paths[start:end] if node >= 0]
            path_tokens = tokens[start : start + len(path)]
            results.append(VerifyResult(path, path_tokens, draft_depth=tree_depth(parents[start:end])))
            start = end
        return results

    def _verify(self, sequence: Sequence, draft: Draft, logits: Tensor) -> Tensor:
        """Applies the request's sampling parameters and verifies one draft, leaving the result on the device."""
        sampling = sequence.request.sampling
        num_nodes = len(logits)
        if sampling.repetition_penalty != 1.0:
            # At each node, the penalty covers the sequence so far and the drafted tokens that lead to the node.
            history = self._to_device(sequence.token_ids).expand(num_nodes, -1)
            seen_token_ids = torch.cat([history, draft.path_tokens()], dim=1)
            logits = sampling.apply_repetition_penalty(logits, seen_token_ids)

        # Each node gets one random number for the acceptance test, and one to sample a token with.
        uniforms = None if sampling.is_greedy else sequence.sampler.uniforms(num_nodes, 2)
        floors = sampling.floors(logits)
        is_blockwise = self.rule == BLOCK

        (result,) = self._graphs.run(
            self._run_verifier,
            logits,
            draft.tokens,
            draft.parents,
            sampling.temperature,
            uniforms,
            floors,
            draft.logits,
            is_blockwise,
        )
        return result

    def _run_verifier(
        self,
        logits: Tensor,
        tokens: Tensor,
        parents: Tensor,
        temperature: float,
        uniforms: Tensor | None,
        floors: Tensor | None,
        draft_logits: Tensor | None,
        is_blockwise: bool,
    ) -> Tensors:
        """Returns one tensor [3, nodes]: the accepted path and its tokens, both padded with -1, and the parents.

        The parents are included so that the host learns the draft's depth from the same read. The inputs are separate
        arguments because `Graphs` copies only those into a captured graph.
        """
        inputs = VerifyInputs(
            logits=logits,
            tokens=tokens,
            parents=parents,
            temperature=temperature,
            uniforms=uniforms,
            floors=floors,
            draft_logits=draft_logits,
            is_blockwise=is_blockwise,
        )
        path_and_tokens = self.verifier(inputs)
        return (torch.cat([path_and_tokens, parents[None].to(path_and_tokens.device)]),)
