"""Tells a near-tie that rounding flipped from a fault."""

from collections.abc import Sequence
from typing import Any

import torch

from specalign.decoding.sequence import RequestOutput
from specalign.target.runner import LAST_POSITION, ModelRunner


@torch.inference_mode()
def first_differences(
    target: ModelRunner, prompts: Sequence[list[int]], outputs: Sequence[RequestOutput], plain: Sequence[RequestOutput]
) -> list[dict[str, Any]]:
    """For each greedy answer that leaves plain decoding's: where, and how far apart the two tokens' logits are."""
    differences = []
    for index, (prompt, ours, theirs) in enumerate(zip(prompts, outputs, plain, strict=True)):
        pairs = list(zip(ours.token_ids, theirs.token_ids, strict=False))
        position = next((position for position, (a, b) in enumerate(pairs) if a != b), None)
        if position is not None:
            logits = target(target.tensor(prompt + theirs.token_ids[:position])[None], logits_at=LAST_POSITION).logits
            a, b = logits[0, 0, list(pairs[position])].tolist()
            differences.append({"prompt": index, "position": position, "logit_gap": abs(a - b)})
    return differences
