"""Train, measure and export drafters for speculative decoding. Only the names in `__all__` are public."""

from typing import TYPE_CHECKING, Any

from specalign.utils.errors import UserError

if TYPE_CHECKING:
    from specalign.api import GenerationResult, SpeculativeDecoder, TextStream
    from specalign.api.running import RunResult, run

__version__ = "0.1.0"
__all__ = ["GenerationResult", "RunResult", "SpeculativeDecoder", "TextStream", "UserError", "run"]


def __getattr__(name: str) -> Any:
    """Imports the public API on first use, so that --help and config errors need not wait seconds for torch."""
    if name in ("run", "RunResult"):
        # Only these need Hydra.
        from specalign.api import running

        return getattr(running, name)
    if name in __all__:
        from specalign import api

        return getattr(api, name)
    raise AttributeError(f"module 'specalign' has no attribute {name!r}")
