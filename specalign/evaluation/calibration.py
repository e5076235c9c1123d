"""How well a drafter's confidence foretells what is accepted."""

from collections.abc import Sequence

import numpy as np

from specalign.decoding.sequence import RequestOutput

_NUM_BINS = 10


def calibration_errors(outputs: Sequence[RequestOutput]) -> list[float] | None:
    """For each draft position, the expected calibration error of the chance that a draft is accepted that far."""
    rounds = [
        (np.cumprod(confidences), round_.accepted)
        for output in outputs
        for round_, confidences in zip(output.rounds, output.confidences, strict=False)
    ]
    errors = []
    for position in range(max((len(chances) for chances, _ in rounds), default=0)):
        pairs = [(chances[position], accepted > position) for chances, accepted in rounds if len(chances) > position]
        foretold, happened = np.nan_to_num(np.array(pairs, dtype=float)).T
        bins = np.minimum(foretold * _NUM_BINS, _NUM_BINS - 1).astype(int)
        errors.append(float(np.abs(np.bincount(bins, foretold - happened)).sum() / len(pairs)))
    return errors or None
