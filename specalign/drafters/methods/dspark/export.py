"""Checkpoint and export share one layout; the export is in the target's dtype."""

from specalign.drafters.formats.portable import export_portable
from specalign.drafters.methods.dspark.model import DSpark

save, export = DSpark.save, export_portable
