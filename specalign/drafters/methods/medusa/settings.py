from dataclasses import dataclass

from specalign.drafters.settings import MethodSettings
from specalign.utils.errors import require_positive


@dataclass
class Settings(MethodSettings):
    num_heads: int
    num_layers: int
    own_projections: bool
    vocab_size: int | None
    decay: float

    def check(self, section: str) -> None:
        super().check(section)
        require_positive(section, self, "num_heads", "num_layers", "vocab_size", "decay")
