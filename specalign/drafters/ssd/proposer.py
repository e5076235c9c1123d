"""The decoder's side of SSD: a proposer that gets its drafts from the worker process."""

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from specalign.decoding.batch import Batch
from specalign.decoding.draft import Draft
from specalign.decoding.proposer import HostProposer
from specalign.decoding.sequence import Sequence
from specalign.decoding.shapes import DraftShape
from specalign.drafters.method import DraftModelMethod
from specalign.drafters.ssd.messages import Command, DraftReply, GetDraft, LoadFailed, LoadModel, Reply, StartSequence
from specalign.drafters.ssd.worker_process import WorkerLost, WorkerProcess
from specalign.target.placement import Placement
from specalign.target.runner import ModelRunner
from specalign.utils.digests import derive_seed
from specalign.utils.errors import UserError

log = logging.getLogger(__name__)

REPLY_TIMEOUT_SECONDS = 120.0  # for every command but the loading of the draft model, which has no limit
_THREADS_PER_DRAFT_THREAD = 4  # where both models run on the CPU, the draft model gets a quarter of the threads


@dataclass
class SSDReport:
    """Counts how often SSD had a draft ready, for one request or summed over several."""

    num_rounds: int = 0
    num_hits: int = 0  # rounds whose draft had been prepared in advance
    waited_seconds: float = 0.0  # that the target spent waiting for drafts
    miss_seconds: float = 0.0  # that the worker spent drafting on demand
    failure: str | None = None  # why the worker is gone, if it is

    @property
    def hit_rate(self) -> float | None:
        """Returns the share of rounds whose draft was ready. A request's first round always misses."""
        return self.num_hits / self.num_rounds if self.num_rounds else None

    @property
    def hidden_share(self) -> float | None:
        """Returns the share of drafting time that SSD saved, against drafting every round on demand.

        It is below 0 if preparing the drafts takes longer than verification.
        """
        if not self.miss_seconds:
            return None

        seconds_per_miss = self.miss_seconds / (self.num_rounds - self.num_hits)
        on_demand_seconds = seconds_per_miss * self.num_rounds
        return 1 - self.waited_seconds / on_demand_seconds


class SSDProposer(HostProposer):
    """Asks the worker process for each draft. If the worker is lost, decoding continues with empty drafts."""

    batch_unsupported_reason = "SSD is on"

    def __init__(
        self,
        method: DraftModelMethod,
        folder: Path,
        target: ModelRunner,
        placement: Placement,
        depth: int,
        num_outcomes: int,
        damping: float,
    ) -> None:
        self._target = target
        self.max_depth = depth
        self.report = SSDReport()

        self._total_threads = torch.get_num_threads()
        if placement.device.type == target.device.type == "cpu":
            draft_threads = max(1, self._total_threads // _THREADS_PER_DRAFT_THREAD)
            self._target_threads = max(1, self._total_threads - draft_threads)
        else:
            draft_threads = self._total_threads
            self._target_threads = self._total_threads

        self.worker = WorkerProcess()
        load_command = LoadModel(
            method=method,
            folder=folder,
            target=replace(target.source),  # a copy without the cached config and tokenizer, which need not be sent
            vocab_size=target.vocab_size,
            placement=placement,
            num_threads=draft_threads,
            depth=depth,
            num_outcomes=num_outcomes,
            damping=damping,
        )
        self._load_draft_model(load_command)
        log.info(
            "SSD: the draft model has %d thread(s) on %s, the target %d.",
            draft_threads,
            placement.device,
            self._target_threads,
        )

    def start(self, sequence: Sequence) -> None:
        request = sequence.request
        self.report = SSDReport(failure=self.report.failure)
        self._num_tokens_sent = len(request.prompt)

        self._call(StartSequence(request.prompt, request.sampling, derive_seed(sequence.seed, "ssd")))
        if not self.report.failure:
            torch.set_num_threads(self._target_threads)

    def draft_on_host(self, batch: Batch, shape: DraftShape) -> Draft:
        (sequence,) = batch.sequences
        token_ids = sequence.token_ids
        started = time.perf_counter()
        reply = self._call(GetDraft(new_tokens=token_ids[self._num_tokens_sent :], depth=shape.depth))
        self._num_tokens_sent = len(token_ids)

        anchor = token_ids[-1:]
        if reply is None:
            return Draft.chain(self._target.tensor([anchor]))
        assert isinstance(reply, DraftReply)

        self.report.num_rounds += 1
        self.report.waited_seconds += time.perf_counter() - started
        if reply.is_hit:
            self.report.num_hits += 1
        else:
            self.report.miss_seconds += reply.seconds

        logits = None if reply.logits is None else torch.from_numpy(reply.logits)[None].to(self._target.device)
        return Draft.chain(self._target.tensor([anchor + reply.tokens]), logits)

    def finish(self, sequence: Sequence) -> None:
        torch.set_num_threads(self._total_threads)

    def close(self) -> None:
        """Kills the worker. Later requests are decoded without drafts."""
        self.worker.stop()
        self.report = SSDReport(failure=self.report.failure or "The draft process was closed")

    def _load_draft_model(self, command: LoadModel) -> None:
        try:
            reply = self.worker.call(command, timeout=None)
        except WorkerLost as error:
            raise UserError(str(error)) from error

        if isinstance(reply, LoadFailed):
            self.worker.stop()
            raise UserError(reply.message)

    def _call(self, command: Command) -> Reply | None:
        """Returns the worker's reply, or None once the worker is gone."""
        if self.report.failure:
            return None

        try:
            return self.worker.call(command, timeout=REPLY_TIMEOUT_SECONDS)
        except WorkerLost as error:
            torch.set_num_threads(self._total_threads)
            self.report.failure = str(error)
            log.warning("%s. Decoding goes on without drafts, and its output stays exact.", self.report.failure)
            return None
