"""Calibrates the confidence head with a scale and an offset on its logit (Platt scaling).

The head learns the probability that a sampled draft token is accepted, given that those before it were. Greedy drafts
are accepted at a different rate, so greedy and sampled drafting are calibrated apart, for each depth of the draft.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

UNCALIBRATED = (1.0, 0.0)  # the scale and offset that change nothing


def calibration_data(logits: Tensor, is_greedy_match: Tensor, overlaps: Tensor, is_drafted: Tensor) -> Tensor:
    """Stacks what `calibrate` needs into one tensor [5, depths, labels]. Each argument is [depths, labels].

    `logits` are the confidence head's. A greedy draft token is accepted where `is_greedy_match`, and a sampled one
    with the probability `overlaps`. `is_drafted` is false where no draft would predict that label at that depth.
    """
    greedy_acceptance = is_greedy_match.float()
    return torch.stack(
        [
            logits.float(),
            greedy_acceptance,
            _reach_probabilities(greedy_acceptance) * is_drafted,
            overlaps,
            _reach_probabilities(overlaps) * is_drafted,
        ]
    )


def _reach_probabilities(acceptance: Tensor) -> Tensor:
    """Returns the probability [depths, labels] that all earlier tokens of the same draft were accepted."""
    reached = [torch.ones_like(acceptance[0])]
    for acceptance_at_depth in acceptance[:-1]:
        # One level deeper, the same draft predicts the next label.
        reached.append((reached[-1] * acceptance_at_depth).roll(1))
    return torch.stack(reached)


def calibrate(calibration_data: Tensor) -> dict[str, list[list[float]]]:
    """Returns a [scale, offset] for each depth, under the keys "greedy" and "sampled"."""
    logits, greedy_acceptance, greedy_reach, sampled_acceptance, sampled_reach = calibration_data.double().nan_to_num()
    depths = range(len(logits))
    return {
        "greedy": [_fit(logits[depth], greedy_acceptance[depth], greedy_reach[depth]) for depth in depths],
        "sampled": [_fit(logits[depth], sampled_acceptance[depth], sampled_reach[depth]) for depth in depths],
    }


def _fit(logits: Tensor, acceptance: Tensor, weights: Tensor) -> list[float]:
    """Fits one [scale, offset] by weighted logistic regression.

    A weak L2 penalty keeps the result near `UNCALIBRATED` at depths that few drafts reach.
    """
    uncalibrated = torch.tensor(UNCALIBRATED, dtype=logits.dtype)
    scale_and_offset = uncalibrated.clone().requires_grad_()
    optimiser = torch.optim.LBFGS([scale_and_offset], max_iter=50, line_search_fn="strong_wolfe")

    def evaluate_loss() -> Tensor:
        optimiser.zero_grad()
        calibrated_logits = scale_and_offset[0] * logits + scale_and_offset[1]
        cross_entropy = F.binary_cross_entropy_with_logits(calibrated_logits, acceptance, weights, reduction="sum")
        penalty = (scale_and_offset - uncalibrated).square().sum()

        loss = cross_entropy + penalty
        loss.backward()
        return loss.detach()

    optimiser.step(evaluate_loss)
    return [round(value, 3) for value in scale_and_offset.tolist()]
