"""stage=download: fetches every model and data set that a job on an offline node will read."""

import logging

from specalign.data.prompts import open_read_log, stream_conversations
from specalign.data.readers.sources import download_rows
from specalign.data.settings import DatasetSpec
from specalign.drafters.registry import get_method
from specalign.drafters.stored import StoredDrafter
from specalign.target.quantisation import fetch_hub_kernels
from specalign.target.source import ModelSource
from specalign.workspace.run import Run

log = logging.getLogger(__name__)


def download(run: Run) -> None:
    """Fetches the drafters and the data sets. Constructing the `Run` has already fetched the target and draft model."""
    _log_model(run.source)
    for repository in fetch_hub_kernels(run.source):
        log.info("download: the kernels of %s.", repository)
    if run.draft:
        _log_model(run.draft)
    for method in run.config.chosen_methods:
        for model in get_method(method).other_models(run.config.method(method), run.source).values():
            log.info("download: %s (weights %s).", model.name, model.fingerprint)

    imported = run.config.imported
    published = StoredDrafter.find(imported.model, imported.revision) if imported.model else None
    for drafter in (run.start, published):
        if drafter:
            log.info("download: %s (weights %s).", drafter.folder, drafter.fingerprint)

    if run.config.data.reads_prompts:
        _download_prompts(run.config.data.dataset_spec)
    if run.config.eval.dataset_spec:
        _download_prompts(run.config.eval.dataset_spec)


def _log_model(source: ModelSource) -> None:
    # Reading the tokenizer and the config also caches any remote code that the model is trusted to run.
    log.info("download: %s (%d tokens, weights %s).", source.name, len(source.tokenizer), source.fingerprint)


def _download_prompts(dataset: DatasetSpec) -> None:
    """Downloads a data set and reads it once, so that a problem with its rows shows now."""
    download_rows(dataset)

    read_log = open_read_log(dataset)
    num_prompts = sum(1 for _ in stream_conversations(dataset, read_log))
    read_log.close(num_prompts)
    log.info("download: %s (%d prompts).", dataset.name, num_prompts)
