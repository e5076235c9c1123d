"""Finds where greedy answers differ from plain decoding's, with the logit gap that tells rounding from a fault."""

from collections.abc import Sequence

import torch

from specalign.decoding.request import RequestOutput
from specalign.evaluation.results import Difference
from specalign.target.model_output import LAST_POSITION
from specalign.target.runner import ModelRunner


@torch.inference_mode()
def first_differences(
    target: ModelRunner, prompts: Sequence[list[int]], outputs: Sequence[RequestOutput], plain: Sequence[RequestOutput]
) -> list[Difference]:
    """Returns the first difference of each answer that has one. Each costs a pass of the target."""
    differences = []
    for index, (prompt, output, expected) in enumerate(zip(prompts, outputs, plain, strict=True)):
        position = _first_mismatch(output.token_ids, expected.token_ids)
        if position is None:
            continue

        shared_prefix = target.tensor(prompt + expected.token_ids[:position])
        logits = target(shared_prefix[None], logits_at=LAST_POSITION).logits[0, 0]
        logit, expected_logit = logits[[output.token_ids[position], expected.token_ids[position]]].tolist()
        differences.append(Difference(prompt=index, position=position, logit_gap=abs(logit - expected_logit)))
    return differences


def _first_mismatch(token_ids: list[int], expected_ids: list[int]) -> int | None:
    for position, (token, expected) in enumerate(zip(token_ids, expected_ids, strict=False)):
        if token != expected:
            return position
    return None
