"""stage=download: fetches all that a job on an offline node will read."""

import logging

from specalign.data.prompts import stream_conversations
from specalign.data.sources import download_rows
from specalign.drafters.stored import StoredDrafter
from specalign.stages.run import Run

log = logging.getLogger(__name__)


def download(run: Run) -> None:
    """Making the run has fetched the models. Reading them also caches any code that they were trusted to bring."""
    for source in filter(None, (run.source, run.draft)):
        log.info("download: %s (%d tokens, weights %s).", source.name, len(source.tokenizer), source.fingerprint)
    imported = run.config.imported
    for stored in filter(
        None, (run.start, StoredDrafter.find(imported.model, imported.revision) if imported.model else None)
    ):
        log.info("download: %s (weights %s).", stored.folder, stored.fingerprint)
    data, evaluation = run.config.data, run.config.eval
    requests = [(data.location, data.max_rows, data.subset, data.split)]
    requests += [(evaluation.path, None, evaluation.subset, evaluation.split)] if evaluation.path else []
    for request in requests:
        download_rows(*request)
        log.info("download: %s (%d prompts).", request[0], sum(1 for _ in stream_conversations(*request)))
    log.info("With the same settings and Hugging Face cache, the run now works under HF_HUB_OFFLINE=1.")
