"""One answered prompt."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Example:
    row_id: int
    split: str
    category: str
    input_ids: list[int]  # exactly what the target read and wrote
    loss_mask: list[int]  # 1 on the tokens that it wrote
    finish_reason: str
    prompt_key: str = ""  # `Prompt.key`

    @property
    def prompt_ids(self) -> list[int]:
        return self.input_ids[: self.loss_mask.index(1)]

    def truncated(self, length: int) -> "Example":
        return replace(self, input_ids=self.input_ids[:length], loss_mask=self.loss_mask[:length])
