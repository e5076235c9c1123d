"""Train, measure and export drafters for speculative decoding."""

from typing import TYPE_CHECKING, Any

from specalign.utils.errors import UserError

if TYPE_CHECKING:
    from specalign.api import GenerationResult, SpeculativeDecoder, TextStream

__version__ = "0.1.0"
__all__ = ["GenerationResult", "SpeculativeDecoder", "TextStream", "UserError"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which --help and config errors should not wait for.
    if name in __all__:
        from specalign import api

        return getattr(api, name)
    raise AttributeError(f"module 'specalign' has no attribute {name!r}")
