"""Defines a drafter's loss: a weighted sum of divergences between the target's distribution p and the drafter's q.

The config imports this module, so it must not import torch.
"""

import re
from typing import NamedTuple

from specalign.utils.errors import require

# How fast `lk_mix` shifts from KL to total variation as the overlap grows.
MIX_RATE = 3.0
# The lowest log p in reverse KL. Without it, a token to which the target gives no probability makes the loss infinite.
LOG_FLOOR = -100.0
# Keeps log(overlap) and 1 / overlap finite.
MIN_OVERLAP = 1e-20

# One term of a sum, such as `tv` or `1.8*tv`.
_TERM = re.compile(r"(?:(?P<weight>\d*\.?\d+)\*)?(?P<name>\w+)")


class Loss(NamedTuple):
    """Holds the weight of each term of the loss. The kernels read the fields in this order.

    The overlap is sum(min(p, q)), which is the acceptance probability of a token sampled from q.
    """

    kl: float = 0.0  # KL(p || q)
    reverse_kl: float = 0.0  # KL(q || p)
    tv: float = 0.0  # total variation: 1 - overlap
    lk_log: float = 0.0  # -log(overlap)
    lk_mix: float = 0.0  # a mix of kl and tv, in which kl has the share exp(-MIX_RATE * overlap)
    ce: float = 0.0  # cross-entropy: -log q of the token that the target generated

    @classmethod
    def parse(cls, text: str, key: str = "loss") -> "Loss":
        """Parses a term's name, or a sum such as `0.1*ce+1.8*tv`. `key` is the setting to name in an error."""
        terms = text.replace(" ", "").split("+")
        weights = {}
        for term in terms:
            match = _TERM.fullmatch(term)
            if match and match["name"] in cls._fields:
                weights[match["name"]] = float(match["weight"] or 1)

        # A malformed, unknown or repeated term leaves fewer weights than terms.
        require(
            len(weights) == len(terms) and any(weights.values()),
            f"{key}={text} is no loss. Give one of {', '.join(cls._fields)}, or a sum such as 0.1*ce+1.8*tv.",
        )
        return cls(**weights)

    @property
    def reads_overlap(self) -> bool:
        """Whether any term with a weight depends on the overlap."""
        return bool(self.tv or self.lk_log or self.lk_mix)
