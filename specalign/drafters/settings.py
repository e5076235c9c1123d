"""The base classes of a method's settings. The default values are in conf/method/."""

from dataclasses import dataclass
from typing import Any, ClassVar

from specalign.kernels.loss import Loss
from specalign.utils.errors import require, require_choice, require_positive


@dataclass
class MethodSettings:
    """Holds the settings that every method has."""

    learning_rate: float
    epochs: float
    loss: str  # in the form that `Loss.parse` reads, such as "kl"

    needs_draft_model: ClassVar[bool] = False  # whether training starts from the language model of `draft.model`
    # How training went before each of these settings existed. A checkpoint from then resumes with these values.
    values_before_added: ClassVar[dict[str, Any]] = {}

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
    unreached_weight: float  # scales the loss at a position that a greedy draft would not reach
    state_regression: float | None  # the weight of common/state_regression.py's loss; None chooses it
    rope: str  # "target" copies the target's RoPE scaling, and "plain" uses none

    values_before_added: ClassVar[dict[str, Any]] = {"unreached_weight": 1.0, "state_regression": 0.0}

    def check(self, section: str) -> None:
        super().check(section)
        require_choice(f"{section}.init", self.init, ["fitted", "random"])
        require_choice(f"{section}.rope", self.rope, ["target", "plain"])
        require_positive(section, self, "vocab_size", "mlp_width", "decay")
        require(0 <= self.unreached_weight <= 1, f"{section}.unreached_weight must be from 0 to 1.")
        require((self.state_regression or 0) >= 0, f"{section}.state_regression must be 0 or more.")
