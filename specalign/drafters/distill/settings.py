from dataclasses import dataclass
from typing import ClassVar

from specalign.drafters.settings import MethodSettings
from specalign.errors import require, require_positive


@dataclass
class Settings(MethodSettings):
    rank: int
    alpha: float
    modules: list[str]

    needs_draft_model: ClassVar[bool] = True

    def check(self, section: str) -> None:
        super().check(section)
        require_positive(section, self, "rank", "alpha")
        require(self.modules, f"{section}.modules is empty. Name linear layers, or give [all-linear].")
