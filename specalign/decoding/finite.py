"""Keeps logits that are NaN or infinite from becoming tokens. An argmax over them would give token 0 for ever."""

from torch import Tensor

from specalign.decoding.request import Request
from specalign.utils.errors import UserError

# It stands in for a token, so that the host learns of the fault without a further read of the device.
_MARK = -2


class NonFiniteLogits(UserError):
    """Stops decoding, and names the request in which it happened."""

    def __init__(self, message: str, request: Request) -> None:
        super().__init__(message)
        self.request = request


def mark_non_finite(paths_and_tokens: Tensor, logits: Tensor) -> Tensor:
    """Marks, in place, each token of a verifier's result that was chosen from logits with no finite maximum.

    Nodes off the accepted path do not count, since plain decoding would never have run them.
    """
    paths, tokens = paths_and_tokens.unbind(1)
    maxima = logits.amax(-1).gather(1, paths.clamp(min=0))
    tokens.masked_fill_(~maxima.isfinite() & (paths >= 0), _MARK)
    return paths_and_tokens


def require_unmarked(token_id: int, request: Request, num_tokens: int) -> None:
    """Raises `NonFiniteLogits` for a mark in place of the token after a sequence's first `num_tokens`."""
    if token_id == _MARK:
        raise NonFiniteLogits(
            f"The target's logits are NaN or infinite after {num_tokens} tokens. Its weights may be damaged, or "
            "float16 may have overflowed: fetch the weights again, or use bfloat16 or float32.",
            request,
        )
