"""Applies a request's sampling parameters to logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from specalign.kernels.verify import draw, probabilities
from specalign.utils.errors import require

# A lower temperature is treated as 0, so that 1 / temperature cannot overflow fp32.
_MIN_TEMPERATURE = 1e-30


@dataclass(frozen=True)
class SamplingParams:
    """Says how tokens are sampled. The steps apply in transformers' order: penalty, temperature, top-k, top-p."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        require(0 <= self.temperature < math.inf, f"temperature must be 0 or more, not {self.temperature}.")
        require(
            self.top_k is None or (isinstance(self.top_k, int) and self.top_k >= 1),
            f"top_k must be a whole number of 1 or more, not {self.top_k}. Leave it unset to keep every token.",
        )
        require(self.top_p is None or 0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}.")
        require(self.repetition_penalty > 0, f"repetition_penalty must be above 0, not {self.repetition_penalty}.")

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _MIN_TEMPERATURE

    def floors(self, logits: Tensor) -> Tensor | None:
        """Returns the lowest logit that top-k and top-p keep in each row of `logits` [..., vocabulary].

        Every token that ties with that logit is kept too. The result is None if neither limit applies.
        """
        top_p = None if self.top_p == 1 else self.top_p
        if self.is_greedy or (self.top_k is None and top_p is None):
            return None

        vocab_size = logits.shape[-1]
        top_k = min(self.top_k or vocab_size, vocab_size)
        top_logits = logits.topk(top_k).values
        if top_p is None:
            return top_logits[..., -1]

        cumulative_probabilities = probabilities(top_logits, self.temperature).cumsum(-1)
        last_kept = (cumulative_probabilities < top_p).sum(-1, keepdim=True).clamp(max=top_k - 1)
        return top_logits.gather(-1, last_kept)[..., 0]

    def apply_repetition_penalty(self, logits: Tensor, seen_token_ids: Tensor) -> Tensor:
        """Penalises the tokens in `seen_token_ids` [..., any]. A token that is listed twice is penalised once."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        seen_logits = logits.gather(-1, seen_token_ids)
        penalty = self.repetition_penalty
        penalised = torch.where(seen_logits < 0, seen_logits * penalty, seen_logits / penalty)
        return logits.scatter(-1, seen_token_ids, penalised)

    def confidence(self, logits: Tensor) -> Tensor:
        """Returns the probability of the likeliest token in each row of a drafter's logits."""
        temperature = 1.0 if self.is_greedy else self.temperature
        return probabilities(logits, temperature).amax(-1)

    def draft_tokens(self, logits: Tensor, uniforms: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Picks a token for each row of a drafter's logits [rows, vocabulary], with `uniforms` [rows] unless greedy.

        It also returns the logits that the tokens were sampled from, after top-k and top-p, or None if greedy.
        """
        if uniforms is None:
            return logits.argmax(-1), None

        # A drafter that overflows may lower acceptance, but must not change the output's distribution.
        logits = logits.nan_to_num(nan=0.0, neginf=-torch.inf)
        floors = self.floors(logits)
        if floors is not None:
            logits = logits.masked_fill(logits < floors[:, None], -torch.inf)
        return draw(probabilities(logits, self.temperature), uniforms), logits
