"""Calibrates the confidence head, a draft position at a time.

The head learns the chance that a sampled token is accepted, given that those before it were. Greedy drafts are
accepted at another rate, so each way of drafting gets a scale and an offset of its own for each position.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

MODES = ("greedy", "sampled")


def calibration_data(logits: Tensor, hits: Tensor, overlaps: Tensor, is_drafted: Tensor) -> Tensor:
    """From [depths, labels] each: the logits, and for each mode the chances of acceptance and of getting that far."""
    parts = [logits.float()]
    for accepted in (hits.float(), overlaps):
        reached = [torch.ones_like(accepted[0])]
        for chances in accepted[:-1]:
            reached.append((reached[-1] * chances).roll(1))
        parts += [accepted, torch.stack(reached) * is_drafted]
    return torch.stack(parts)


def calibrate(calibration_data: Tensor) -> dict[str, list[list[float]]]:
    logits, *observed = calibration_data.double().nan_to_num()
    return {
        mode: [_fit(*position) for position in zip(logits, *observed[2 * index : 2 * index + 2], strict=True)]
        for index, mode in enumerate(MODES)
    }


def _fit(logits: Tensor, accepted: Tensor, reached: Tensor) -> list[float]:
    """Logistic regression, with a weak pull towards changing nothing for the positions that few drafts reach."""
    unchanged = torch.tensor([1.0, 0.0], dtype=logits.dtype)
    line = unchanged.clone().requires_grad_()
    optimiser = torch.optim.LBFGS([line], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        misfit = F.binary_cross_entropy_with_logits(line[0] * logits + line[1], accepted, reached, reduction="sum")
        (total := misfit + (line - unchanged).square().sum()).backward()
        return total.detach()

    optimiser.step(loss)
    return [round(value, 3) for value in line.tolist()]
