"""The public decoder and its results."""

from specalign.api.decoder import SpeculativeDecoder
from specalign.api.results import GenerationResult, TextStream

__all__ = ["GenerationResult", "SpeculativeDecoder", "TextStream"]
