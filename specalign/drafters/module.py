"""What the training loop and a method pass to each other."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from specalign.data.batches import Batch
from specalign.target.head import TargetHead
from specalign.target.source import ModelSource


class DrafterModule(nn.Module):
    """A drafter's weights while it trains. Those that need a gradient are fp32."""

    settings: Any  # its method's, which `build` sets
    aux_layer_ids: tuple[int, ...] = ()
    max_length: int = 1 << 30
    may_be_zero: tuple[str, ...] = ()  # prefixes of the weights that start at zero, and work so

    def has_sound_vocabulary(self) -> bool:
        """Whether a loaded map from its own vocabulary to the target's holds together."""
        return True

    def recomputable(self) -> Iterable[nn.Module]:
        """The parts that gradient checkpointing runs again, rather than keep their activations."""
        return ()

    def require_packing(self) -> None:
        """Raises `UserError` if rows that share a line would see each other."""

    def calibrate(self, calibration_data: Tensor) -> None:
        """Hears, before each checkpoint, the `LossOutput.calibration_data` of all validation rows."""


@dataclass(frozen=True)
class MemoryEstimate:
    """A drafter's size in numbers, from configs alone."""

    trained: int
    held: int  # in memory while it trains, the trained ones included
    saved: int  # in a checkpoint
    exported: int
    other_layouts: int  # in the export too, at most
    vocab_size: int
    activations: int  # kept for the backward pass, for each token
    recomputable: int  # those of them that gradient checkpointing drops


@dataclass(frozen=True)
class BuildContext:
    target: TargetHead
    draft: ModelSource | None
    ranking: Tensor  # every token id, the likeliest in the training rows first
    sample: Callable[[Sequence[int]], Batch]  # a few training rows, with the features at these taps
    start: Path | None = None  # a checkpoint or export to continue from, which `adopt` has checked


@dataclass(frozen=True)
class LossOutput:
    loss: Tensor  # summed over the labels; the loop divides, so accumulation equals a larger batch
    ranks: Tensor  # [depths, labels]: where the draft at each depth ranks the token that the target wrote, from 0
    terms: dict[str, Tensor] = field(default_factory=dict)  # further sums to log
    calibration_data: Tensor | None = None  # [..., labels], for `DrafterModule.calibrate`
