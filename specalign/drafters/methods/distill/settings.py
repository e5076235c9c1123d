from dataclasses import dataclass
from typing import ClassVar

from specalign.drafters.settings import MethodSettings
from specalign.utils.errors import require, require_positive


@dataclass
class Settings(MethodSettings):
    rank: int
    alpha: float
    modules: list[str]
    on_policy_fraction: float

    needs_draft_model: ClassVar[bool] = True

    def check(self, section: str) -> None:
        super().check(section)
        require_positive(section, self, "rank", "alpha")
        require(0 <= self.on_policy_fraction <= 1, f"{section}.on_policy_fraction must be from 0 to 1.")
        require(self.modules, f"{section}.modules is empty. Name linear layers, or give [all-linear].")
