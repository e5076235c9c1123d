"""The decoder's side of SSD: a proposer that asks the draft's own process, and outlives it."""

import logging
import os
import subprocess
import time
import weakref
from dataclasses import dataclass, replace
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import torch

import specalign
from specalign.decoding.draft import Draft, ExpansionPolicy, Proposer
from specalign.decoding.sampling import Sampler
from specalign.decoding.shapes import DraftShape
from specalign.drafters.method import DraftModelMethod
from specalign.drafters.ssd.worker import WorkerConfig
from specalign.target.hidden_states import HiddenStates
from specalign.target.loading import Placement
from specalign.target.runner import ModelRunner
from specalign.utils.errors import UserError
from specalign.utils.startup import main_command

log = logging.getLogger(__name__)

PATIENCE = 120.0  # seconds for a reply, once the draft is loaded


@dataclass
class SSDReport:
    """Of one request, or the sum of several."""

    num_rounds: int = 0
    num_hits: int = 0
    waited_seconds: float = 0.0  # by the target, for its drafts
    miss_seconds: float = 0.0  # spent drafting on demand
    failure: str | None = None  # why there is no draft process

    @property
    def hit_rate(self) -> float | None:
        """A request's first round always misses."""
        return self.num_hits / self.num_rounds if self.num_rounds else None

    @property
    def hidden_share(self) -> float | None:
        """Of the time that drafting every round on demand would take. Below 0 if preparing outlasts verifying."""
        if not self.miss_seconds:
            return None
        return 1 - self.waited_seconds / (self.miss_seconds / (self.num_rounds - self.num_hits) * self.num_rounds)


class SSDProposer(Proposer):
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
        self._target, self.max_depth, self.report = target, depth, SSDReport()
        self._number, self._all_threads = 0, torch.get_num_threads()
        shares_cores = placement.device.type == target.device.type == "cpu"
        own = max(1, self._all_threads // 4) if shares_cores else self._all_threads
        self._target_threads = max(1, self._all_threads - own) if shares_cores else self._all_threads
        self._pipe, theirs = Pipe()
        # Not multiprocessing's spawn, which would run the user's script again.
        command = main_command(WorkerConfig.__module__, str(theirs.fileno()))
        path = os.pathsep.join(filter(None, [str(Path(specalign.__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path}
        self.process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()], start_new_session=True)
        self._stop = weakref.finalize(self, _kill, self.process)
        theirs.close()
        setup = WorkerConfig(
            method, folder, replace(target.source), target.vocab_size, placement, own, depth, num_outcomes, damping
        )
        if refusal := self._ask("load", setup) or self.report.failure:
            self._stop()
            raise UserError(refusal)
        log.info("SSD: the draft has %d thread(s) on %s, the target %d.", own, placement.device, self._target_threads)

    def start(self, prompt: list[int], hidden_states: HiddenStates, sampler: Sampler) -> None:
        self.report, self._num_told = SSDReport(failure=self.report.failure), len(prompt)
        high, low = (sampler.uniforms(2) * 2**24).long().tolist()
        self._ask("start", prompt, sampler.sampling, high << 24 | low)
        if not self.report.failure:
            torch.set_num_threads(self._target_threads)

    def propose(
        self,
        sequence: list[int],
        hidden_states: HiddenStates,
        shape: DraftShape,
        expansion_policy: ExpansionPolicy | None = None,
    ) -> Draft:
        started, report = time.perf_counter(), self.report
        reply, self._num_told = self._ask("draft", sequence[self._num_told :], shape.depth), len(sequence)
        if reply is None:
            return Draft.chain(self._target.tensor(sequence[-1:]))
        tokens, logits, is_hit, seconds = reply
        report.num_rounds += 1
        report.num_hits += is_hit
        report.miss_seconds += 0 if is_hit else seconds
        report.waited_seconds += time.perf_counter() - started
        sampled = None if logits is None else torch.from_numpy(logits).to(self._target.device)
        return Draft.chain(self._target.tensor(sequence[-1:] + tokens), sampled)

    def finish(self) -> None:
        torch.set_num_threads(self._all_threads)

    def close(self) -> None:
        self._stop()
        self.report = SSDReport(failure=self.report.failure or "The draft process was closed")

    def _ask(self, verb: str, *arguments: Any) -> Any:
        """None once the process is gone."""
        if self.report.failure:
            return None
        self._number += 1
        try:
            self._pipe.send((self._number, verb, *arguments))
            while self._pipe.poll(None if verb == "load" else PATIENCE):
                number, reply = self._pipe.recv()
                # An interrupted request leaves its reply behind.
                if number == self._number:
                    return reply
            failure = f"The draft process gave no answer in {PATIENCE:g} s"
        except (EOFError, OSError):
            failure = "The draft process died"
        self._stop()
        self.finish()
        self.report.failure = f"{failure} (exit code {self.process.returncode})"
        if verb != "load":
            log.warning("%s. Decoding goes on without drafts, and its output stays exact.", self.report.failure)
        return None


def _kill(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()
