"""Defines the `dspark` section of the config. Its defaults are in conf/method/dspark.yaml."""

from dataclasses import dataclass

from specalign.drafters.settings import HiddenStateDrafterSettings
from specalign.utils.errors import require, require_choice, require_positive

# These settings have the same names in a drafter's `dflash_config`.
DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")


@dataclass
class Settings(HiddenStateDrafterSettings):
    """Chooses the block drafter's variant and sizes."""

    variant: str  # dspark, dflash or dflash2
    block_size: int  # the slots in a block: the anchor and the mask tokens
    num_layers: int  # the drafter's decoder layers

    # DSpark only
    markov_rank: int  # the rank of the Markov head
    confidence_weight: float  # the weight of the confidence head's loss

    # DFlash 2 only
    conv_kernel_size: int  # the taps of each convolution
    conv_group_size: int  # the channels that share a kernel's input-dependent part
    train_convolutions: bool  # otherwise they stay as they start, which for a new drafter is the identity
    selector_rank: int
    selector_top_k: int  # the candidates for each slot
    selector_weight: float  # the weight of the selector's loss; 0 leaves the selector untrained

    def check(self, section: str) -> None:
        super().check(section)
        require_choice(f"{section}.variant", self.variant, ["dspark", "dflash", "dflash2"])
        require_positive(section, self, "block_size", "num_layers", "markov_rank", "confidence_weight")
        require_positive(section, self, *DFLASH2_KEYS)
        require(self.selector_weight >= 0, f"{section}.selector_weight must be 0 or more, not {self.selector_weight}.")
        require(
            self.variant != "dflash2" or self.vocab_size is None,
            f"{section}.vocab_size must be null for dflash2, whose selector reads the target's token ids.",
        )
        require(
            self.variant == "dspark" or self.block_size > 1,
            f"{section}.block_size must be 2 or more for {self.variant}, whose first slot drafts nothing.",
        )
