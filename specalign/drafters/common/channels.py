"""Measures the typical size of each channel of hidden states."""

from torch import Tensor

_MIN_CHANNEL_SHARE = 0.1  # no channel's size is taken to be below this share of the mean size


def channel_sizes(states: Tensor) -> Tensor:
    """Returns the root mean square of each channel of states [tokens, width], with a floor.

    Leave out each prompt's first token, whose hidden states are a thousand times larger than the rest.
    """
    sizes = states.float().nan_to_num().square().mean(0).sqrt()
    floor = _MIN_CHANNEL_SHARE * float(sizes.mean()) + 1e-6
    return sizes.clamp(min=floor)
