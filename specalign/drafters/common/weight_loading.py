"""Loads stored tensors into a drafter's module, and refuses those that are damaged or were made for another target."""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from specalign.drafters.module import DrafterModule
from specalign.kernels.shortlist import MIN_VOCAB_SIZE, ShortlistHead
from specalign.target.runner import ModelRunner
from specalign.utils.errors import require

_MAX_NAMES_IN_MESSAGE = 5


def require_target_shape(folder: Path, trained: dict[str, int], actual: dict[str, int]) -> None:
    """Raises `UserError` unless the sizes of the target that the drafter was `trained` for are the `actual` ones."""
    require(
        trained == actual,
        f"The drafter in {folder} was trained for a target with {trained}, and this one has {actual}. Use its own "
        "target, or train a drafter for this one.",
    )


def require_nonzero_tensors(
    tensors: Iterable[tuple[str, Tensor]], folder: Path, may_be_zero: tuple[str, ...] = ()
) -> None:
    """Raises `UserError` for a weight that is all zero or not finite. Biases and `may_be_zero` prefixes may be zero.

    A tensor that was never gathered or written would otherwise load without an error, and only lower acceptance.
    """
    for name, tensor in tensors:
        if not tensor.is_floating_point():
            continue

        is_zero_allowed = name.endswith("bias") or name.startswith(may_be_zero)
        require(
            tensor.isfinite().all() and (is_zero_allowed or tensor.any()),
            f"{folder} has an empty tensor: {name} is all zero or not finite. Export or fetch it again.",
        )


def load_checked_weights(module: DrafterModule, tensors: dict[str, Tensor], folder: Path) -> None:
    """Checks the tensors and assigns them to `module` without a copy, so the module may be on the meta device."""
    expected_shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    stored_shapes = {name: tensor.shape for name, tensor in tensors.items()}
    names = expected_shapes.keys() | stored_shapes.keys()
    mismatched = sorted(name for name in names if expected_shapes.get(name) != stored_shapes.get(name))
    listed = ", ".join(mismatched[:_MAX_NAMES_IN_MESSAGE])
    require(not mismatched, f"{folder} has missing, extra or misshapen tensors: {listed}. Export it again.")
    require_nonzero_tensors(tensors.items(), folder, module.may_be_zero)

    module.load_state_dict(tensors, assign=True)
    require(module.has_valid_vocabulary(), f"The vocabulary map in {folder} is damaged. Export or fetch it again.")


def load_for_drafting(module: DrafterModule, tensors: dict[str, Tensor], folder: Path, target: ModelRunner) -> None:
    """Loads the tensors into `module`, freezes it, and gives it the target's device, dtype and linear kernel."""
    load_checked_weights(module, tensors, folder)
    module.to(target.device, target.placement.dtype).eval().requires_grad_(False)

    linear = target.placement.drafter_linear
    if linear.rounds_to_int8 and (weights := module.head_and_norm_weights()):
        head_weight, norm_weight = weights
        if len(head_weight) >= MIN_VOCAB_SIZE:
            module.lm_head = ShortlistHead(head_weight, norm_weight)
    linear.pack(module, kept_in_bf16=module.kept_in_bf16)
