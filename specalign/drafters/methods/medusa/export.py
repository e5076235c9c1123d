"""Checkpoint and export share one layout; the export is in the target's dtype."""

from pathlib import Path

from specalign.drafters.formats.portable import export_portable, write_portable
from specalign.drafters.methods.medusa.model import Medusa

export = export_portable


def save(module: Medusa, folder: Path) -> None:
    write_portable(folder, module.config, module.state_dict())
