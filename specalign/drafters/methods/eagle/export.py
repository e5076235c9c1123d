"""Checkpoint and export share one layout; the export is in the target's dtype."""

from specalign.drafters.formats.portable import export_portable
from specalign.drafters.methods.eagle.model import Eagle

save, export = Eagle.save, export_portable
