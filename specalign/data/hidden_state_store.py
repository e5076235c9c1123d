"""Stores the target's hidden states from generation, for as many examples as fit a disk budget.

The store can be deleted at any time: training recomputes whatever is not in it.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from specalign.target.hidden_states import HiddenStates
from specalign.utils.files import staged_file, write_tensors

log = logging.getLogger(__name__)

_METADATA = {"format_version": "1"}


def write_hidden_states(folder: Path, row_id: int, hidden_states: HiddenStates) -> None:
    """Writes one example's states. An example always gets the same file, so writing it twice takes no more room."""
    if not hidden_states:
        return
    tensors = {_tensor_name(row_id, layer_id): states for layer_id, states in hidden_states.items()}
    with staged_file(folder / f"from-{row_id:08d}.safetensors") as staging:
        write_tensors(staging, tensors, _METADATA)


class HiddenStateStore:
    """Reads the states that `folder` held when it was opened. With no folder, the store is empty."""

    def __init__(self, folder: Path | None = None) -> None:
        self._file_by_tensor_name: dict[str, Path] = {}
        if folder is not None:
            for path in folder.glob("from-*.safetensors"):
                self._index(path)

    def _index(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as file:
                if file.metadata() == _METADATA:
                    self._file_by_tensor_name |= dict.fromkeys(file.keys(), path)
        except (OSError, SafetensorError):
            log.warning("%s is damaged; its hidden states will be recomputed.", path)

    def has(self, row_id: int, aux_layer_ids: Sequence[int]) -> bool:
        """Returns whether the example's states are stored for all of these layers."""
        return all(_tensor_name(row_id, layer_id) in self._file_by_tensor_name for layer_id in aux_layer_ids)

    def read(self, row_id: int, layer_id: int) -> Tensor:
        """Returns one example's states [tokens, width] at one layer, on the CPU."""
        name = _tensor_name(row_id, layer_id)
        with safe_open(self._file_by_tensor_name[name], "pt") as file:
            return file.get_tensor(name)


def _tensor_name(row_id: int, layer_id: int) -> str:
    return f"{row_id}/{layer_id}"
