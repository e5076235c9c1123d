"""Defines the `medusa` section of the config. Its defaults are in conf/method/medusa.yaml."""

from dataclasses import dataclass

from specalign.drafters.settings import MethodSettings
from specalign.utils.errors import require_positive


@dataclass
class Settings(MethodSettings):
    """Chooses the number and the size of the Medusa heads."""

    num_heads: int  # also the greatest depth of a draft
    num_layers: int  # the residual layers in each head
    own_projections: bool  # train an LM head for each Medusa head; otherwise they share one that is frozen
    vocab_size: int | None  # the size of the draft vocabulary; None for the target's whole vocabulary
    decay: float  # the loss of head k (from 0) has the weight decay ** k

    def check(self, section: str) -> None:
        super().check(section)
        require_positive(section, self, "num_heads", "num_layers", "vocab_size", "decay")
