"""Defines the `eagle` section of the config. Its defaults are in conf/method/eagle.yaml."""

from dataclasses import dataclass

from specalign.drafters.settings import HiddenStateDrafterSettings
from specalign.utils.errors import require, require_choice, require_positive

_EAGLE3_ONLY = ("layers", "train_head", "fc_norm", "norm_output", "state_regression")


@dataclass
class Settings(HiddenStateDrafterSettings):
    """Chooses EAGLE's variant, and the options that only one variant has."""

    variant: str  # eagle3 or eagle1

    # EAGLE-3
    unroll_steps: int  # the number of drafting steps in the training-time test
    train_head: bool  # train the drafter's LM head, which otherwise stays a copy of the target's
    fc_norm: bool  # EAGLE 3.1: normalise each aux hidden state before feature fusion
    norm_output: bool  # EAGLE 3.1: apply the final norm to the state that the next step reads

    # EAGLE-1
    regression_weight: float  # the weight of the feature regression loss
    feature_noise: float  # training adds uniform noise of up to this size to the target's hidden states

    def check(self, section: str) -> None:
        super().check(section)
        require_choice(f"{section}.variant", self.variant, ["eagle3", "eagle1"])
        require_positive(section, self, "unroll_steps", "regression_weight")
        require(self.feature_noise >= 0, f"{section}.feature_noise must be 0 or more, not {self.feature_noise}.")

        if self.variant == "eagle1":
            for key in _EAGLE3_ONLY:
                require(
                    getattr(self, key) in (None, False),
                    f"{section}.{key} applies to eagle3 only; eagle1 maps the target's final state to its next one.",
                )
