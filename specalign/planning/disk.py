"""Estimates the disk space that a run takes, and checks it against the space that is free."""

from dataclasses import dataclass
from pathlib import Path

import torch

from specalign.config.schema import Config
from specalign.planning.planned_run import PlannedDrafter, PlannedRun
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.placement import stored_dtype
from specalign.target.sizes import weight_bytes
from specalign.training.checkpoints import NUM_RESUMABLE
from specalign.utils.paths import free_bytes, nearest_existing

_CORPUS_BYTES_PER_TOKEN = 14  # Parquet, its memory-mapped copy, and the journal
_SAVED_WEIGHT_BYTES = 4  # checkpoints are fp32
_RESUME_STATE_BYTES = 12  # for each trained weight: itself and AdamW's two moments, in fp32


@dataclass(frozen=True)
class DiskUse:
    """Gives the bytes that remain when the work has ended, and the most that it takes on the way."""

    final: float
    peak: float


@dataclass(frozen=True)
class OutputFolders:
    """Names the two folders that a run writes to, which may be on different file systems."""

    run: Path
    corpus: Path

    def free_run_bytes(self) -> float:
        return free_bytes(self.run)

    def spare_corpus_bytes(self, for_corpus: float, for_drafters: float) -> float:
        """Returns what the corpus's file system has left after the run's outputs, as `generate` reckons it."""
        return free_bytes(self.corpus) - for_corpus - for_drafters

    def shortage_reason(self, for_corpus: float, for_drafters: float) -> str | None:
        """Returns a message if that many bytes do not fit, and None if they do."""
        if nearest_existing(self.corpus).stat().st_dev == nearest_existing(self.run).stat().st_dev:
            needs = {self.run: for_corpus + for_drafters}
        else:
            needs = {self.corpus: for_corpus, self.run: for_drafters}

        for folder, needed in needs.items():
            free = free_bytes(folder)
            if needed > free:
                return (
                    f"The run needs up to {format_gb(needed)} of disk in {folder}, and {format_gb(free)} are free. "
                    "Free some space, choose another run_dir, or lower train.keep_checkpoints or data.max_rows."
                )
        return None


def format_gb(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:,.2f} GB"


def corpus_bytes(run: PlannedRun) -> float:
    """Counts the corpus without its cached hidden states."""
    return run.corpus.num_tokens * _CORPUS_BYTES_PER_TOKEN


def hidden_state_bytes(run: PlannedRun, dtype: torch.dtype) -> float:
    """Counts every hidden state that training reads, which is what an unlimited cache would hold."""
    layer_ids = {FINAL_LAYER_ID}
    for drafter in run.drafters:
        layer_ids.update(drafter.aux_layer_ids)

    # Half of the held-out examples are the test split, which training never reads.
    corpus = run.corpus
    share_read = (corpus.num_examples + corpus.num_train_examples) / 2 / corpus.num_examples
    return share_read * corpus.num_tokens * len(layer_ids) * run.target.text_config.hidden_size * dtype.itemsize


def cache_limit(config: Config, spare_bytes: float) -> float:
    """Returns the disk that hidden states may take. They only save time, so they get at most half of what is spare."""
    return max(0.0, min(config.corpus.feature_cache_gb * 1e9, spare_bytes / 2))


def stored_state_bytes(run: PlannedRun, dtype: torch.dtype, folders: OutputFolders) -> float:
    """Counts the hidden states that `generate` will have the room to store."""
    if run.config.generate.server.url:
        return 0.0  # a server returns none
    spare = folders.spare_corpus_bytes(corpus_bytes(run), drafters_disk_use(run, with_exports=True).peak)
    return min(hidden_state_bytes(run, dtype), cache_limit(run.config, spare))


def export_bytes(run: PlannedRun) -> float:
    """Counts the exports of all drafters, in every layout."""
    itemsize = stored_dtype(run.target).itemsize
    merged_target = weight_bytes(run.target, torch.float32) if run.target.adapter and run.config.serves_in_engine else 0
    return merged_target + sum(
        (drafter.sizes.exported + drafter.sizes.other_layouts) * itemsize for drafter in run.drafters
    )


def drafters_disk_use(run: PlannedRun, *, with_exports: bool, together: bool = False) -> DiskUse:
    """Counts the checkpoints of all drafters, and their exports if asked."""
    checkpoints = [_checkpoints_disk_use(run, drafter) for drafter in run.drafters]
    trained = sum(use.final for use in checkpoints)
    exports = export_bytes(run) if with_exports else 0

    # Unless the drafters train together, only the largest of these adds to the peak. The exports come last.
    temporary = [use.peak - use.final for use in checkpoints]
    if together:
        temporary = [sum(temporary)]
    return DiskUse(final=trained + exports, peak=trained + max([exports, *temporary]))


def _checkpoints_disk_use(run: PlannedRun, drafter: PlannedDrafter) -> DiskUse:
    num_checkpoints = run.num_checkpoints(drafter)
    weights = _SAVED_WEIGHT_BYTES * drafter.sizes.saved
    resume_state = _RESUME_STATE_BYTES * drafter.sizes.trained

    # A finished drafter keeps the resume state of its last checkpoint but one.
    final = num_checkpoints * weights
    if num_checkpoints > 1:
        final += resume_state

    # The oldest resumable checkpoint is removed only once the next is complete.
    num_resumable = min(NUM_RESUMABLE + 1, run.schedule(drafter).num_steps - 1)
    peak = num_checkpoints * weights + num_resumable * (weights + resume_state)
    return DiskUse(final, peak)
