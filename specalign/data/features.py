"""The target's hidden states, kept from generation while they fit a disk budget.

The cache can be deleted at any time: training recomputes whatever is not in it.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from specalign.target.model import Features

log = logging.getLogger(__name__)

_FORMAT = {"format_version": "1"}


class FeatureWriter:
    def __init__(self, folder: Path, budget_bytes: float) -> None:
        self.folder, self.bytes_left = folder, budget_bytes
        self.is_full = budget_bytes <= 0
        self.num_rows = 0

    def write(self, rows: dict[int, Features]) -> None:
        tensors: dict[str, Tensor] = {}
        num_rows = 0
        for row_id, features in rows.items():
            # The constant covers a tensor's entry in the file's header.
            size = sum(states.nbytes + 256 for states in features.values())
            self.is_full = self.is_full or size > self.bytes_left
            if features and not self.is_full:
                tensors |= {f"{row_id}/{tap}": states for tap, states in features.items()}
                self.bytes_left -= size
                num_rows += 1
        if tensors:
            self.folder.mkdir(exist_ok=True)
            save_file(tensors, self.folder / f"from-{self.num_rows:08d}.safetensors", metadata=_FORMAT)
            self.num_rows += num_rows


class FeatureCache:
    def __init__(self, folder: Path | None = None) -> None:
        self._files: dict[str, Path] = {}
        for path in folder.glob("*.safetensors") if folder else ():
            try:
                with safe_open(path, "pt") as file:
                    if file.metadata() == _FORMAT:
                        self._files |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError):
                log.warning("%s is damaged; its hidden states will be recomputed.", path)

    def has(self, row_id: int, taps: Sequence[int]) -> bool:
        return all(f"{row_id}/{tap}" in self._files for tap in taps)

    def read(self, row_id: int, taps: Sequence[int]) -> Features:
        with safe_open(self._files[f"{row_id}/{taps[0]}"], "pt") as file:
            return {tap: file.get_tensor(f"{row_id}/{tap}") for tap in taps}
