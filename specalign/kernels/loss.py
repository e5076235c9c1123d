"""Which distances between the target's distribution p and the draft's q a drafter minimises. Imports no torch."""

import re
from typing import NamedTuple

from specalign.utils.errors import require

MIX_RATE = 3.0  # how soon lk_mix turns from KL to total variation, as the overlap grows
LOG_FLOOR = -100.0  # of p in reverse KL, which a token that the target rules out would make infinite
MIN_OVERLAP = 1e-20


class Loss(NamedTuple):
    """The weight of each term. The overlap, sum(min(p, q)), is the chance that a sampled draft is accepted."""

    kl: float = 0.0  # KL(p || q)
    reverse_kl: float = 0.0  # KL(q || p)
    tv: float = 0.0  # total variation: 1 - overlap
    lk_log: float = 0.0  # -log(overlap)
    lk_mix: float = 0.0  # kl and tv, with exp(-MIX_RATE * overlap) as the share of kl
    ce: float = 0.0  # -log q of the token that the target wrote

    @classmethod
    def parse(cls, text: str, key: str = "loss") -> "Loss":
        """A term's name, or a sum such as 0.1*ce+1.8*tv."""
        found = [re.fullmatch(r"(?:(\d*\.?\d+)\*)?(\w+)", term) for term in text.replace(" ", "").split("+")]
        terms = {term[2]: float(term[1] or 1) for term in found if term and term[2] in cls._fields}
        require(
            len(terms) == len(found) and any(terms.values()),
            f"{key}={text} is no loss. Give one of {', '.join(cls._fields)}, or a sum such as 0.1*ce+1.8*tv.",
        )
        return cls(**terms)

    @property
    def reads_overlap(self) -> bool:
        return bool(self.tv or self.lk_log or self.lk_mix)
