"""Checkpoint and export share one layout; the export is in the target's dtype."""

from specalign.drafters.eagle.model import Eagle
from specalign.drafters.portable import export_portable

save, export = Eagle.save, export_portable
