"""Combines the results of validation batches into a loss and an acceptance."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from numpy.typing import NDArray
from torch import Tensor

from specalign.data.batches import Batch
from specalign.drafters.common.scoring import LossOutput
from specalign.drafters.formats.manifest import Validation
from specalign.evaluation.metrics import Acceptance, bootstrap, replay_chain


@dataclass(frozen=True)
class BatchResult:
    """Holds one batch's `LossOutput` on the host, so that it can be sent to other processes."""

    loss: float  # summed over the labels
    label_ranks: NDArray  # [depths, labels]: where the drafter ranks each label among all tokens, from 0
    labels_per_example: list[int]
    calibration_data: NDArray | None  # [..., labels]

    @classmethod
    def of(cls, output: LossOutput, batch: Batch) -> "BatchResult":
        calibration_data = None if output.calibration_data is None else output.calibration_data.cpu().numpy()
        return cls(
            loss=float(output.loss),
            label_ranks=output.ranks.cpu().numpy(),
            labels_per_example=batch.labels_per_example,
            calibration_data=calibration_data,
        )


def join_calibration_data(results: Sequence[BatchResult]) -> Tensor | None:
    """Concatenates the calibration data of all batches. Returns None for a method that has none."""
    if results[0].calibration_data is None:
        return None
    return torch.cat([torch.from_numpy(result.calibration_data) for result in results], dim=-1)


def summarise(results: Sequence[BatchResult], chain_length: int) -> Validation:
    """Computes the mean loss, and the acceptance of a greedy chain that is replayed over each stored answer."""
    rounds_by_example = []
    num_labels = 0
    for result in results:
        for label_ranks in torch.from_numpy(result.label_ranks).split(result.labels_per_example, dim=1):
            is_top_choice = label_ranks[:chain_length] == 0
            rounds_by_example.append(replay_chain(is_top_choice.tolist()))
            num_labels += label_ranks.shape[1]

    acceptance = Acceptance.of([round_ for rounds in rounds_by_example for round_ in rounds])
    num_emitted = [sum(round_.emitted for round_ in rounds) for rounds in rounds_by_example]
    num_rounds = [len(rounds) for rounds in rounds_by_example]
    loss = sum(result.loss for result in results) / num_labels
    return Validation(
        accepted_length=acceptance.accepted_length,
        loss=loss if loss < torch.inf else None,  # JSON has no NaN or infinity
        acceptance_by_position=acceptance.by_position,
        accepted_length_interval=bootstrap(operator.truediv, num_emitted, num_rounds).interval,
    )
