from dataclasses import dataclass

from specalign.drafters.settings import HiddenStateDrafterSettings
from specalign.utils.errors import require, require_choice, require_positive


@dataclass
class Settings(HiddenStateDrafterSettings):
    variant: str
    unroll_steps: int
    train_head: bool
    fc_norm: bool
    norm_output: bool
    regression_weight: float
    feature_noise: float

    def check(self, section: str) -> None:
        super().check(section)
        require_choice(f"{section}.variant", self.variant, ["eagle3", "eagle1"])
        require_positive(section, self, "unroll_steps", "regression_weight")
        require(self.feature_noise >= 0, f"{section}.feature_noise must be 0 or more, not {self.feature_noise}.")
        for key in ("layers", "train_head", "fc_norm", "norm_output"):
            require(
                self.variant == "eagle3" or getattr(self, key) in (None, False),
                f"{section}.{key} applies to eagle3 only; eagle1 maps the target's final state to its next one.",
            )
