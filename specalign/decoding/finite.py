"""Keeps logits that are NaN or infinite from becoming tokens. An argmax over them would give token 0 for ever."""

import torch
import torch.nn.functional as F
from torch import Tensor

from specalign.decoding.draft import Draft
from specalign.decoding.request import Request
from specalign.utils.errors import UserError

# These stand in for a token, so that the host learns of the fault without a further read of the device.
_FROM_TARGET = -2
_FROM_DRAFTER = -3


class NonFiniteLogits(UserError):
    """Stops decoding, and names the request in which it happened."""

    def __init__(self, message: str, request: Request) -> None:
        super().__init__(message)
        self.request = request


def mark_non_finite(paths_and_tokens: Tensor, draft: Draft, logits: Tensor) -> Tensor:
    """Replaces each token of a verifier's result that was chosen from logits with no finite maximum.

    Nodes off the accepted path do not count, since plain decoding would never have run them. A drafter's logits count
    only where they are the draft distribution of rejection sampling.
    """
    marks = torch.where(logits.amax(-1).isfinite(), 0, _FROM_TARGET)
    if draft.logits is not None:
        is_bad = ~draft.logits.amax(-1).isfinite() & (draft.parents[:, 1:] >= 0)
        # Block verification reads the whole chain, so the root is marked for any of its nodes.
        at_root = F.pad(is_bad.any(1, keepdim=True), (0, draft.num_drafted))
        marks = torch.where(at_root & (marks == 0), _FROM_DRAFTER, marks)

    paths, tokens = paths_and_tokens.unbind(1)
    on_path = marks.gather(1, paths.clamp(min=0))
    return torch.stack([paths, torch.where((on_path < 0) & (paths >= 0), on_path, tokens)], dim=1)


def require_unmarked(token_id: int, request: Request, num_tokens: int) -> None:
    """Raises `NonFiniteLogits` for a mark in place of the token after a sequence's first `num_tokens`."""
    if token_id >= 0:
        return
    owner = "drafter" if token_id == _FROM_DRAFTER else "target"
    raise NonFiniteLogits(
        f"The {owner}'s logits are NaN or infinite after {num_tokens} tokens. Its weights may be damaged, or float16 "
        "may have overflowed: fetch the weights again, or use bfloat16 or float32.",
        request,
    )
