"""Checkpoint and export share one layout; the export is in the target's dtype."""

from pathlib import Path

from specalign.drafters.eagle.model import Eagle
from specalign.drafters.portable import export_portable, write_portable

export = export_portable


def save(module: Eagle, folder: Path) -> None:
    tensors = module.state_dict()
    if module.input_scale is not None:
        tensors["fc.weight"] = tensors["fc.weight"] / module.input_scale
    write_portable(folder, module.config, tensors)
