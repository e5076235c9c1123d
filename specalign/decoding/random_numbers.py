"""Computes a round's random numbers from each sequence's seed and position, so that its batch changes none of them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from specalign.kernels.keyed_random import UNIFORM_BITS, keyed_bits

# The uses of a random number, which index the last dimension of `round_uniforms`.
DRAFT = 0  # to sample a draft token
ACCEPT = 1  # to accept or reject it
EMIT = 2  # to sample the target's own token

_POSITION_SHIFT = 24  # a counter holds a position above this many bits, and a level and a use below


def round_uniforms(seeds: Sequence[int], positions: Sequence[int], num_levels: int) -> NDArray[np.float32]:
    """Returns numbers in [0, 1) as [sequences, levels, uses]. Level k is for the token at `positions` + k.

    `EMIT` depends only on that token's position. So a seed gives the same tokens with a top-k or lookup draft as with
    no drafter.

    `DRAFT` and `ACCEPT` depend on the round's first position too. Block verification looks at tokens that it then
    rejects, so using their numbers again in the next round would bias the output.
    """
    first_positions = np.array(positions, np.uint64)[:, None]
    levels = np.arange(num_levels, dtype=np.uint64)

    counters = np.empty((len(seeds), num_levels, 3), np.uint64)
    counters[..., DRAFT] = (first_positions << _POSITION_SHIFT) + 2 * levels + 1
    counters[..., ACCEPT] = counters[..., DRAFT] + 1
    counters[..., EMIT] = (first_positions + levels) << _POSITION_SHIFT

    bits = keyed_bits(np.array(seeds, np.uint64)[:, None, None], counters)
    return (bits >> (64 - UNIFORM_BITS)).astype(np.float32) * np.float32(2.0**-UNIFORM_BITS)
