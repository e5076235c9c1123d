"""The inputs and outputs that every version of the divergence op shares. divergence.py holds the reference.

The student is the drafter and the teacher is the target. The kernels take the fields as arguments, in this order.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Chunk(NamedTuple):
    """Holds the student's and the teacher's logits for some tokens, one token a row."""

    student: Tensor  # [rows, vocabulary]
    teacher: Tensor  # [rows, vocabulary]
    # [vocabulary]: added to both sets of logits. In a sampled vocabulary it weights a token that represents several.
    offsets: Tensor
    # [rows]: the teacher's total probability on this vocabulary, which bounds the overlap if it is a reduced one.
    coverage: Tensor
    weights: Tensor  # [rows]: the weight of each row's loss
    labels: Tensor  # [rows]: the column of the token that the target generated

    @classmethod
    def plain(cls, student: Tensor, teacher: Tensor, weights: Tensor, labels: Tensor) -> "Chunk":
        """Makes a chunk over the full vocabulary, which has no offsets and a coverage of 1."""
        offsets = weights.new_zeros(student.shape[1])
        coverage = torch.ones_like(weights)
        return cls(student, teacher, offsets, coverage, weights, labels)


class DivergenceOutput(NamedTuple):
    """Holds each row's loss and statistics, and the gradient."""

    losses: Tensor  # [rows]: already multiplied by the rows' weights
    overlaps: Tensor  # [rows]: sum(min(p, q)), the acceptance probability
    ranks: Tensor  # [rows]: the label's rank in the student's logits. The best is 0, and NaN logits rank it last.
    gradient: Tensor  # [rows, vocabulary]: of the summed losses with respect to the student's logits, in their dtype

    @classmethod
    def empty_for(cls, chunk: Chunk) -> "DivergenceOutput":
        """Allocates the outputs for a kernel to fill."""
        return cls(
            losses=torch.empty_like(chunk.weights),
            overlaps=torch.empty_like(chunk.weights),
            ranks=torch.empty_like(chunk.labels),
            gradient=torch.empty_like(chunk.student),
        )
