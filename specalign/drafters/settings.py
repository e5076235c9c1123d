"""The base classes of a method's settings. The default values are in conf/method/."""

from dataclasses import dataclass
from typing import ClassVar

from specalign.kernels.loss import Loss
from specalign.utils.errors import require_choice, require_positive


@dataclass
class MethodSettings:
    """Holds the settings that every method has."""

    learning_rate: float
    epochs: float
    loss: str  # in the form that `Loss.parse` reads, such as "kl"

    needs_draft_model: ClassVar[bool] = False  # whether training starts from the language model of `draft.model`

    def check(self, section: str) -> None:
        """Raises `UserError` for an invalid value. `section` is the method's name in the config, for the message."""
        require_positive(section, self, "learning_rate", "epochs")
        Loss.parse(self.loss, f"{section}.loss")


@dataclass
class HiddenStateDrafterSettings(MethodSettings):
    """Holds the settings of a drafter that runs decoder layers over the target's hidden states."""

    layers: list[int] | None  # the aux layer ids; None chooses them from the target's depth
    vocab_size: int | None  # tokens in the draft vocabulary; None keeps the target's whole vocabulary
    mlp_width: int | None  # the MLP's intermediate size; None makes it the hidden size
    grouped_attention: bool  # whether to use the target's number of key heads, rather than one for each query head
    init: str  # "fitted" starts from the weights of common/fitted_init.py, and "random" does not
    decay: float  # the loss at each draft position is weighted by this factor times the weight of the one before
    rope: str  # "target" copies the target's RoPE scaling, and "plain" uses none

    def check(self, section: str) -> None:
        super().check(section)
        require_choice(f"{section}.init", self.init, ["fitted", "random"])
        require_choice(f"{section}.rope", self.rope, ["target", "plain"])
        require_positive(section, self, "vocab_size", "mlp_width", "decay")
