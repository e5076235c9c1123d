"""Checkpoint and export share one layout; the export is in the target's dtype."""

from specalign.drafters.dspark.model import DSpark
from specalign.drafters.portable import export_portable

save, export = DSpark.save, export_portable
