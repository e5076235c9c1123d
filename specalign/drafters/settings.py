"""What every method's settings have in common. The defaults are in conf/method/."""

from dataclasses import dataclass
from typing import ClassVar

from specalign.kernels.loss import Loss
from specalign.utils.errors import require_choice, require_positive


@dataclass
class MethodSettings:
    learning_rate: float
    epochs: float
    loss: str

    needs_draft_model: ClassVar[bool] = False

    def check(self, section: str) -> None:
        require_positive(section, self, "learning_rate", "epochs")
        Loss.parse(self.loss, f"{section}.loss")


@dataclass
class HiddenStateDrafterSettings(MethodSettings):
    """Those of a drafter that runs decoder layers over the target's features."""

    layers: list[int] | None
    vocab_size: int | None
    mlp_width: int | None
    grouped_attention: bool
    init: str
    decay: float
    rope: str

    def check(self, section: str) -> None:
        super().check(section)
        require_choice(f"{section}.init", self.init, ["fitted", "random"])
        require_choice(f"{section}.rope", self.rope, ["target", "plain"])
        require_positive(section, self, "vocab_size", "mlp_width", "decay")
