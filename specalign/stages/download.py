"""stage=download: fetches all that a job on an offline node will read."""

import logging

from specalign.data.prompts import open_read_log, stream_conversations
from specalign.data.readers.sources import download_rows
from specalign.drafters.stored import StoredDrafter
from specalign.workspace.run import Run

log = logging.getLogger(__name__)


def download(run: Run) -> None:
    """Making the run has fetched the models. Reading them also caches any code that they were trusted to bring."""
    for source in filter(None, (run.source, run.draft)):
        log.info("download: %s (%d tokens, weights %s).", source.name, len(source.tokenizer), source.fingerprint)
    imported = run.config.imported
    published = StoredDrafter.find(imported.model, imported.revision) if imported.model else None
    for stored in filter(None, (run.start, published)):
        log.info("download: %s (weights %s).", stored.folder, stored.fingerprint)
    for reading in filter(None, (run.config.data.reading, run.config.eval.reading)):
        download_rows(reading)
        read_log = open_read_log(reading)
        read_log.close(count := sum(1 for _ in stream_conversations(reading, read_log)))
        log.info("download: %s (%d prompts).", reading.name, count)
    log.info("With the same settings and Hugging Face cache, the run now works under HF_HUB_OFFLINE=1.")
