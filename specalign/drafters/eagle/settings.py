from dataclasses import dataclass

from specalign.drafters.settings import MethodSettings
from specalign.errors import require, require_choice, require_positive


@dataclass
class Settings(MethodSettings):
    variant: str
    layers: list[int] | None
    vocab_size: int | None
    unroll_steps: int
    decay: float
    rope: str
    regression_weight: float
    feature_noise: float

    def check(self, section: str) -> None:
        super().check(section)
        require_choice(f"{section}.variant", self.variant, ["eagle3", "eagle1"])
        require_choice(f"{section}.rope", self.rope, ["target", "plain"])
        require_positive(section, self, "vocab_size", "unroll_steps", "decay", "regression_weight")
        require(self.feature_noise >= 0, f"{section}.feature_noise must be 0 or more, not {self.feature_noise}.")
        require(
            self.variant == "eagle3" or self.layers is None,
            f"{section}.layers applies to eagle3 only; eagle1 reads the target's final state.",
        )
