from dataclasses import dataclass

from specalign.drafters.settings import HiddenStateDrafterSettings
from specalign.utils.errors import require, require_choice, require_positive


@dataclass
class Settings(HiddenStateDrafterSettings):
    variant: str
    block_size: int
    num_layers: int
    markov_rank: int
    confidence_weight: float

    def check(self, section: str) -> None:
        super().check(section)
        require_choice(f"{section}.variant", self.variant, ["dspark", "dflash"])
        require_positive(section, self, "block_size", "num_layers", "markov_rank", "confidence_weight")
        require(
            self.variant == "dspark" or self.block_size > 1,
            f"{section}.block_size must be 2 or more for dflash, whose first slot drafts nothing.",
        )
