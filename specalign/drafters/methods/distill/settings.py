"""Defines the `distill` section of the config. Its defaults are in conf/method/distill.yaml."""

from dataclasses import dataclass
from typing import ClassVar

from specalign.drafters.settings import MethodSettings
from specalign.utils.errors import require, require_positive


@dataclass
class Settings(MethodSettings):
    """Chooses the LoRA adapter, and how much of the training is on-policy."""

    rank: int  # LoRA's r
    alpha: float  # LoRA's alpha: the update is scaled by alpha / rank
    modules: list[str]  # the names of the linear layers to adapt, or [all-linear]
    on_policy_fraction: float  # this share of the steps, at the end, trains on the draft model's own samples

    needs_draft_model: ClassVar[bool] = True

    def check(self, section: str) -> None:
        super().check(section)
        require_positive(section, self, "rank", "alpha")
        require(0 <= self.on_policy_fraction <= 1, f"{section}.on_policy_fraction must be from 0 to 1.")
        require(self.modules, f"{section}.modules is empty. Name linear layers, or give [all-linear].")
