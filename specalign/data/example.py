"""Defines a training example."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Example:
    """Holds the tokens of one prompt and its answer. The fields are the columns of the corpus."""

    row_id: int
    split: str
    category: str
    input_ids: list[int]  # exactly what the target read and wrote
    loss_mask: list[int]  # 1 on the tokens that the target wrote
    finish_reason: str
    prompt_key: str = ""  # `Prompt.key`

    @property
    def prompt_ids(self) -> list[int]:
        return self.input_ids[: self.loss_mask.index(1)]

    @property
    def num_inputs(self) -> int:
        """The number of tokens that a model reads. The last token is only a label."""
        return len(self.input_ids) - 1

    def truncated(self, length: int) -> "Example":
        """Returns a copy with only the first `length` tokens."""
        return replace(self, input_ids=self.input_ids[:length], loss_mask=self.loss_mask[:length])
