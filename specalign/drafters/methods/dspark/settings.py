"""Defines the `dspark` section of the config. Its defaults are in conf/method/dspark.yaml."""

from dataclasses import dataclass

from specalign.drafters.settings import HiddenStateDrafterSettings
from specalign.utils.errors import require, require_choice, require_positive


@dataclass
class Settings(HiddenStateDrafterSettings):
    """Chooses the block drafter's variant and sizes."""

    variant: str  # dspark or dflash
    block_size: int  # the slots in a block: the anchor and the mask tokens
    num_layers: int  # the drafter's decoder layers

    # DSpark only
    markov_rank: int  # the rank of the Markov head
    confidence_weight: float  # the weight of the confidence head's loss

    def check(self, section: str) -> None:
        super().check(section)
        require_choice(f"{section}.variant", self.variant, ["dspark", "dflash"])
        require_positive(section, self, "block_size", "num_layers", "markov_rank", "confidence_weight")
        require(
            self.variant == "dspark" or self.block_size > 1,
            f"{section}.block_size must be 2 or more for dflash, whose first slot drafts nothing.",
        )
