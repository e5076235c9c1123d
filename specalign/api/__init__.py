"""Provides the public Python API: the decoder, its result and its text stream."""

from specalign.api.decoder import SpeculativeDecoder
from specalign.api.results import GenerationResult
from specalign.api.stream import TextStream

__all__ = ["GenerationResult", "SpeculativeDecoder", "TextStream"]
