"""Measures how well a drafter's confidence predicts acceptance."""

from collections.abc import Sequence

import numpy as np

from specalign.decoding.request import RequestOutput

_NUM_BINS = 10


def calibration_errors(outputs: Sequence[RequestOutput]) -> list[float] | None:
    """Returns the expected calibration error at each draft position, or None if the drafter gives no confidences.

    The prediction at a position is the probability that the draft is accepted up to and including it.
    """
    predictions = []  # for each round, one for each position
    accepted_counts = []
    for output in outputs:
        for round_, confidences in zip(output.rounds, output.confidences, strict=False):
            predictions.append(np.cumprod(confidences))
            accepted_counts.append(round_.accepted)

    errors = []
    max_depth = max(map(len, predictions), default=0)
    for position in range(max_depth):
        rounds = [index for index, prediction in enumerate(predictions) if len(prediction) > position]
        predicted = np.nan_to_num(np.array([predictions[index][position] for index in rounds], dtype=float))
        observed = np.array([accepted_counts[index] > position for index in rounds], dtype=float)

        bins = np.minimum(predicted * _NUM_BINS, _NUM_BINS - 1).astype(int)
        gap_by_bin = np.bincount(bins, weights=predicted - observed)
        errors.append(float(np.abs(gap_by_bin).sum() / len(rounds)))
    return errors or None
