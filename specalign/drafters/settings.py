"""What every method's settings have in common. The defaults are in conf/method/."""

from dataclasses import dataclass
from typing import ClassVar

from specalign.errors import require_positive


@dataclass
class MethodSettings:
    learning_rate: float
    epochs: int

    needs_draft_model: ClassVar[bool] = False

    def check(self, section: str) -> None:
        require_positive(section, self, "learning_rate", "epochs")
