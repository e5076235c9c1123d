"""Turns the target's logits over each row's draft into a verdict. The exact rules are in kernels/verify.py."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specalign.decoding.draft import Draft, tree_depth
from specalign.decoding.sequence import Row, VerifyResult
from specalign.kernels.graphs import Graphs, Tensors
from specalign.kernels.path import KernelPath
from specalign.kernels.verify import VerifyInputs, choose_verifier, draw, probabilities, verify_reference
from specalign.target.runner import ModelRunner

RULES = BLOCK, TOKEN, TYPICAL = "block", "token", "typical"

_HIGHEST_BAR, _BAR_SCALE = 0.09, 0.3  # Medusa's


class RejectionSampler:
    def __init__(self, target: ModelRunner, rule: str) -> None:
        self._tensor, self.rule = target.tensor, rule
        self.verifier, self.path = choose_verifier(target.device)
        self._graphs = Graphs(None if self.verifier is verify_reference or rule == TYPICAL else target.capture)
        if rule == TYPICAL:
            self.verifier, self.path = verify_typical, KernelPath("pytorch", "typical acceptance, which is LOSSY")

    def __call__(self, rows: Sequence[Row], drafts: Sequence[Draft], logits: Sequence[Tensor]) -> list[VerifyResult]:
        on_device = [self._verify(*each) for each in zip(rows, drafts, logits, strict=True)]
        # With a fixed shape, this is the only place in a round where the host waits for the device.
        columns, verdicts, start = torch.cat(on_device, dim=1).tolist(), [], 0
        for draft in drafts:
            path, tokens, parents = (line[start : start + len(draft.tokens)] for line in columns)
            length, start = sum(node >= 0 for node in path), start + len(path)
            verdicts.append(VerifyResult(path[:length], tokens[:length], tree_depth(parents)))
        return verdicts

    def _verify(self, row: Row, draft: Draft, logits: Tensor) -> Tensor:
        sampling = row.job.sampling
        if sampling.repetition_penalty != 1.0:
            history = self._tensor(row.sequence).expand(len(logits), -1)
            logits = sampling.penalise(logits, torch.cat([history, draft.paths()], dim=1))
        uniforms = None if sampling.is_greedy else row.sampler.uniforms(len(logits), 2)
        inputs = logits, draft.tokens, draft.parents, sampling.temperature, uniforms, sampling.floors(logits)
        return self._graphs.run(self._with_parents, *inputs, draft.logits, self.rule == BLOCK)[0]

    def _with_parents(self, *fields: Any) -> Tensors:
        inputs = VerifyInputs(*fields)
        verdict = self.verifier(inputs)
        return (torch.cat([verdict, inputs.parents[None].to(verdict.device)]),)


def verify_typical(inputs: VerifyInputs) -> Tensor:
    """Medusa's rule, which is LOSSY: it takes the longest path whose tokens the target finds likely enough."""
    if inputs.uniforms is None:
        return verify_reference(inputs)
    p = probabilities(inputs.logits, inputs.temperature, inputs.floors)
    bars = (_BAR_SCALE * torch.xlogy(p, p).sum(-1).exp()).clamp(max=_HIGHEST_BAR)
    above = inputs.parents.clamp(min=0)
    chances, passes = p[above, inputs.tokens].tolist(), (p[above, inputs.tokens] > bars[above]).tolist()
    paths = {0: ([0], 1.0)}
    for node, parent in enumerate(inputs.parents.tolist()):
        if parent in paths and passes[node]:
            paths[node] = [*paths[parent][0], node], paths[parent][1] * chances[node]
    path, _ = max(paths.values(), key=lambda each: (len(each[0]), each[1]))
    tokens = inputs.tokens[path[1:]].tolist() + draw(p[path[-1:]], inputs.uniforms[path[-1:], 1]).tolist()
    padding = [-1] * (len(p) - len(path))
    return torch.tensor([path + padding, tokens + padding])
