"""Temperature, truncation, the repetition penalty, and a request's random numbers."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from specalign.kernels.verify import draw, probabilities
from specalign.utils.errors import require


@dataclass(frozen=True)
class SamplingParams:
    """The steps apply in transformers' order: penalty, temperature, top-k, top-p."""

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
        # Below this, 1 / temperature overflows fp32.
        return self.temperature < 1e-30

    def floors(self, logits: Tensor) -> Tensor | None:
        """For logits [rows, vocabulary], each row's lowest logit that top-k and top-p keep. Ties are all kept."""
        top_p = self.top_p if self.top_p is not None and self.top_p < 1 else None
        if self.is_greedy or (self.top_k is None and top_p is None):
            return None
        best = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1])).values
        if top_p is None:
            return best[:, -1]
        mass = probabilities(best, self.temperature).cumsum(-1)
        last = (mass < top_p).sum(-1, keepdim=True).clamp(max=best.shape[-1] - 1)
        return best.gather(1, last)[:, 0]

    def penalise(self, logits: Tensor, seen: Tensor) -> Tensor:
        """Applies the repetition penalty to the ids `seen` [rows, any]."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        scores = logits.gather(1, seen)
        scores = torch.where(scores < 0, scores * self.repetition_penalty, scores / self.repetition_penalty)
        return logits.scatter(1, seen, scores)

    def confidence(self, logits: Tensor) -> Tensor:
        """For each row of a drafter's logits, the probability of its likeliest token."""
        return probabilities(logits, 1.0 if self.is_greedy else self.temperature).amax(-1)

    def pick(self, logits: Tensor, uniforms: Tensor) -> Tensor:
        if self.is_greedy:
            return logits.argmax(-1)
        return draw(probabilities(logits, self.temperature, self.floors(logits)), uniforms)


class Sampler:
    """One request's source of randomness, shared by the drafter and the verifier."""

    def __init__(self, sampling: SamplingParams, device: torch.device, seed: int | None = None) -> None:
        self.sampling = sampling
        self._generator = torch.Generator(device)
        if seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(seed)

    def uniforms(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self._generator.device)

    def draft_token(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """A token for each row of logits and, if they were sampled, the truncated logits that they came from."""
        if self.sampling.is_greedy:
            return logits.argmax(-1), None
        # A drafter that overflows must cost acceptance only, never exactness.
        logits = logits.nan_to_num(nan=0.0, neginf=-torch.inf)
        floors = self.sampling.floors(logits)
        if floors is not None:
            logits = logits.masked_fill(logits < floors[:, None], -torch.inf)
        return draw(probabilities(logits, self.sampling.temperature), self.uniforms(len(logits))), logits
