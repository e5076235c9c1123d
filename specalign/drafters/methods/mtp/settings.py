"""Defines the `mtp` section of the config. Its defaults are in conf/method/mtp.yaml."""

from dataclasses import dataclass

from specalign.drafters.settings import MethodSettings
from specalign.utils.errors import require_positive


@dataclass
class Settings(MethodSettings):
    """Says which head is tuned, and how deep."""

    model: str | None  # the folder or Hub id of the model whose head is the start; None is the target
    unroll_steps: int  # the number of drafting steps in the training-time test
    decay: float  # the loss of each step is weighted by this factor times the weight of the one before
    train_experts: bool  # train the routed experts of an MoE head, which otherwise stay as they are

    def check(self, section: str) -> None:
        super().check(section)
        require_positive(section, self, "unroll_steps", "decay")
