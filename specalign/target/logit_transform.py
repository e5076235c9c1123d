"""Finds the scale and soft cap that a model applies to the output of its LM head."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specalign.target.numerics import logits_agree, probe_tokens
from specalign.target.placement import Placement
from specalign.target.source import ModelSource
from specalign.utils.errors import require


@dataclass(frozen=True)
class LogitTransform:
    """Scales the output of the LM head, and then limits it to (-soft_cap, soft_cap) with a tanh."""

    scale: float = 1.0
    soft_cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1.0:
            logits = logits * self.scale
        if self.soft_cap:
            logits = torch.tanh(logits / self.soft_cap) * self.soft_cap
        return logits

    @classmethod
    def candidates(cls, config: Any) -> list["LogitTransform"]:
        """Returns the transforms that the config could mean.

        Some families apply the scale before the LM head. Their final hidden states already include it.
        """
        soft_cap = getattr(config, "final_logit_softcapping", None)
        multiplier = getattr(config, "logit_scale", None) or 1.0
        divisor = getattr(config, "logits_scaling", None) or 1.0
        return [cls(scale=multiplier / divisor, soft_cap=soft_cap), cls(scale=1.0, soft_cap=soft_cap)]


def find_logit_transform(model: Any, source: ModelSource, placement: Placement) -> LogitTransform:
    """Runs the transformers model once, and returns the candidate transform that rebuilds its logits.

    The config alone is not trusted, because wrong teacher logits would train a useless drafter with no error.
    """
    lm_head = model.get_output_embeddings()
    if source.is_quantised:
        weight = getattr(lm_head, "weight", None)
        require(
            isinstance(weight, Tensor) and weight.dtype == placement.dtype,
            f"The head of {source.name} is quantised, and drafters start from it. Quantise only its layers.",
        )

    input_ids = probe_tokens(lm_head.out_features, placement.device)[None]
    head_inputs: list[Tensor] = []
    with torch.no_grad(), torch.autocast(placement.device.type, enabled=False):
        with lm_head.register_forward_pre_hook(lambda _, args: head_inputs.append(args[0])):
            expected = model(input_ids=input_ids, use_cache=False).logits
        raw_logits = lm_head(head_inputs[-1])

    candidates = LogitTransform.candidates(model.config.get_text_config(decoder=True))
    best = min(candidates, key=lambda transform: float((transform(raw_logits) - expected).norm()))
    require(
        logits_agree(best(raw_logits), expected, placement.dtype),
        f"{source.name} changes its logits after the head in a way that specalign cannot rebuild, so no "
        "drafter can be trained with it. Lookup and untrained drafts still work.",
    )
    return best
