"""The target's hidden states, kept from generation while they fit a disk budget.

The cache can be deleted at any time: training recomputes whatever is not in it.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from specalign.target.runner import Features
from specalign.utils.files import staged_file, write_tensors

log = logging.getLogger(__name__)

_FORMAT = {"format_version": "1"}


def write_features(folder: Path, row_id: int, features: Features) -> None:
    """A row always gets the same file, so writing it twice takes no more room."""
    if tensors := {f"{row_id}/{tap}": states for tap, states in features.items()}:
        with staged_file(folder / f"from-{row_id:08d}.safetensors") as staging:
            write_tensors(staging, tensors, _FORMAT)


class FeatureCache:
    def __init__(self, folder: Path | None = None) -> None:
        self._files: dict[str, Path] = {}
        for path in folder.glob("from-*.safetensors") if folder else ():
            try:
                with safe_open(path, "pt") as file:
                    if file.metadata() == _FORMAT:
                        self._files |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError):
                log.warning("%s is damaged; its hidden states will be recomputed.", path)

    def has(self, row_id: int, taps: Sequence[int]) -> bool:
        return all(f"{row_id}/{tap}" in self._files for tap in taps)

    def read(self, row_id: int, tap: int) -> Tensor:
        with safe_open(self._files[f"{row_id}/{tap}"], "pt") as file:
            return file.get_tensor(f"{row_id}/{tap}")
