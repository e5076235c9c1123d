"""The target's hidden states, kept from generation while they fit a disk budget.

The cache can be deleted at any time: training recomputes whatever is not in it.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from specalign.target.hidden_states import HiddenStates
from specalign.utils.files import staged_file, write_tensors

log = logging.getLogger(__name__)

_FORMAT = {"format_version": "1"}


def write_hidden_states(folder: Path, row_id: int, hidden_states: HiddenStates) -> None:
    """A row always gets the same file, so writing it twice takes no more room."""
    if tensors := {f"{row_id}/{layer_id}": states for layer_id, states in hidden_states.items()}:
        with staged_file(folder / f"from-{row_id:08d}.safetensors") as staging:
            write_tensors(staging, tensors, _FORMAT)


class HiddenStateStore:
    def __init__(self, folder: Path | None = None) -> None:
        self._files: dict[str, Path] = {}
        for path in folder.glob("from-*.safetensors") if folder else ():
            try:
                with safe_open(path, "pt") as file:
                    if file.metadata() == _FORMAT:
                        self._files |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError):
                log.warning("%s is damaged; its hidden states will be recomputed.", path)

    def has(self, row_id: int, aux_layer_ids: Sequence[int]) -> bool:
        return all(f"{row_id}/{layer_id}" in self._files for layer_id in aux_layer_ids)

    def read(self, row_id: int, layer_id: int) -> Tensor:
        with safe_open(self._files[f"{row_id}/{layer_id}"], "pt") as file:
            return file.get_tensor(f"{row_id}/{layer_id}")
