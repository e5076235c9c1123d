"""The base class of the `nn.Module` that a method trains."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


class DrafterModule(nn.Module):
    """Holds a drafter's weights. During training, those that need a gradient are fp32."""

    settings: Any  # the method's settings, which `Method.build` must store here
    aux_layer_ids: tuple[int, ...] = ()  # the target's layers whose hidden states the drafter reads
    max_length: int = 1 << 30  # tokens in the longest example that it can train on; by default there is no limit
    may_be_zero: tuple[str, ...] = ()  # name prefixes of weights that may be all zero; any other is refused on loading
    kept_in_bf16: tuple[str, ...] = ()  # its own linear layers that `draft.compress` rounds to bf16, and not to int8

    def has_valid_vocabulary(self) -> bool:
        """Returns whether the loaded map from the draft vocabulary to the target's token ids is valid."""
        return True

    def head_and_norm_weights(self) -> tuple[Tensor, Tensor] | None:
        """Returns the weights of the LM head and of the norm before it, if a `ShortlistHead` may replace `lm_head`."""
        return None

    def recomputable(self) -> Iterable[nn.Module]:
        """Returns the submodules that gradient checkpointing runs again, rather than keep their activations."""
        return ()

    def compilable(self) -> list[Any]:
        """Returns the bound methods that `train.compile` compiles. They must take tensors, by position."""
        return []

    def hidden_matrices(self) -> dict[str, nn.Parameter]:
        """Returns the weights that Muon may train, by name: those of linear layers that map hidden states to others."""
        return {}

    def require_packing(self) -> None:
        """Raises `UserError` if examples that are packed into one batch row would attend to each other."""

    def describe_attention(self, dtype: torch.dtype) -> str | None:
        """Returns which attention kernel trains the drafter in this dtype, or None if it has no choice of one."""
        return None

    def calibrate(self, calibration_data: Tensor) -> None:
        """Receives the `LossOutput.calibration_data` of all validation examples, before each checkpoint is saved."""
