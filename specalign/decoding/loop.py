"""The draft-and-verify loop. Plain decoding drafts nothing, and one request is a batch of one."""

import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Sequence

import torch

from specalign.decoding.draft import Draft, Proposer
from specalign.decoding.lookup import LookupProposer
from specalign.decoding.policies.adaptive import Scheduler
from specalign.decoding.policies.cost_model import Costs, load_costs
from specalign.decoding.policies.fixed import Planner
from specalign.decoding.rejection_sampler import BLOCK, Judge
from specalign.decoding.sampling import Sampler, Sampling
from specalign.decoding.sequence import Decoded, Job, Row, Seat
from specalign.decoding.shapes import NO_DRAFT, DraftShape
from specalign.target.pool import Line, Pool, PoolLine, Step, prefill, read_all
from specalign.target.runner import LAST, LanguageModel
from specalign.utils.errors import require


class Decoder:
    def __init__(
        self,
        target: LanguageModel,
        proposer: Proposer | Sequence[Proposer] | None = None,
        shape: DraftShape = NO_DRAFT,
        clock: Callable[[], float] = time.perf_counter,
        rule: str = BLOCK,
        costs: Costs | None = None,
    ) -> None:
        """Only a scheduled shape takes several proposers. Its costs are measured unless they are given."""
        proposers = [proposer] if isinstance(proposer, Proposer) else list(proposer or ())
        if shape.is_tree:
            require(proposers and proposers[0].drafts_trees, f"This drafter drafts only chains, not {shape}.")
            require(
                target.tree_obstacle is None,
                f"{target.source.name} cannot verify {shape}: {target.tree_obstacle}. Use a chain.",
            )
        self.target, self.clock, self.judge = target, clock, Judge(target, rule)
        self.shape = shape.at_most(proposers[0].max_depth) if proposers else NO_DRAFT
        self._cache = target.request_cache
        self.planner = Planner(target, proposers, self.shape)
        if self.shape.is_scheduled:
            models = [each for each in proposers if not isinstance(each, LookupProposer)]
            looks_up = shape.joins_lookup or len(models) < len(proposers)
            self.planner = Scheduler(target, models, costs or load_costs(target, models), looks_up)
        self.taps = tuple(dict.fromkeys(tap for each in proposers for tap in each.taps))
        self.kernel_path = {
            "linear": str(target.placement.linear),
            "layers": str(target.layer_path),
            "verify": str(self.judge.path),
        }

    def decode(
        self,
        prompt: list[int],
        max_new_tokens: int,
        sampling: Sampling,
        stop_ids: Collection[int] = (),
        seed: int | None = None,
    ) -> Decoded:
        return self.decode_all([Job(prompt, max_new_tokens, sampling, stop_ids, seed)])[0]

    def decode_all(self, jobs: Sequence[Job], batch_size: int = 1, budget: int | None = None) -> list[Decoded]:
        answers = {row.index: row.decoded() for row in self.run(jobs, batch_size, budget) if row.finish_reason}
        return [answers[index] for index in range(len(jobs))]

    @torch.inference_mode()
    def run(self, jobs: Sequence[Job], batch_size: int = 1, budget: int | None = None) -> Generator[Row, None, None]:
        """Yields a row whenever it has grown. One that finishes gives its place to the next job.

        A scheduler puts at most `budget` tokens into a pass of the target.
        """
        pool = Pool() if min(batch_size, len(jobs)) > 1 else None
        waiting, rows = deque(enumerate(jobs)), list[Row]()
        self.planner.begin(jobs, budget)
        try:
            while waiting or rows:
                if waiting and len(rows) < batch_size:
                    rows.append(self._open(*waiting.popleft(), PoolLine(pool) if pool else self._cache))
                    grown = rows[-1:]
                    self._prefill(rows[-1])
                else:
                    grown = list(rows)
                    self._round(rows)
                for row in grown:
                    if row.finish_reason:
                        rows.remove(row)
                        row.close()
                yield from grown
        finally:
            for row in rows:
                row.close()

    def _round(self, rows: Sequence[Row]) -> None:
        started, target = self.clock(), self.target
        drafts = self.planner.draft(rows)
        steps = [Step(draft.tokens, row.line, draft.ancestry) for row, draft in zip(rows, drafts, strict=True)]
        outputs = read_all(target, steps, self.taps)
        verdicts = self.judge(rows, drafts, [output.logits[0] for output in outputs])
        self.planner.learn(verdicts)
        for row, draft, output, verdict in zip(rows, drafts, outputs, verdicts, strict=True):
            kept = {tap: states[0, target.tensor(verdict.path)] for tap, states in output.features.items()}
            row.advance(verdict, kept, draft.confidences)
        seconds = self.clock() - started
        for row in rows:
            row.note_time(seconds, len(rows))

    def _open(self, index: int, job: Job, line: Line) -> Row:
        end = min(len(job.prompt) + job.max_new_tokens, self.target.context_length)
        seats = [Seat(each.fork(line) if isinstance(line, PoolLine) else each) for each in self.planner.proposers]
        return Row(index, job, end, Sampler(job.sampling, self.target.device, job.seed), line, seats)

    def _prefill(self, row: Row) -> None:
        started, prompt = self.now(), row.job.prompt
        output = prefill(self.target, prompt, row.line, self.taps, LAST)
        (verdict,) = self.judge([row], [Draft.chain(self.target.tensor(prompt[-1:]))], [output.logits[0]])
        row.emit(verdict.tokens)
        for seat in row.seats:
            seat.proposer.start(prompt, {tap: output.features[tap][0, :-1] for tap in seat.proposer.taps}, row.sampler)
            seat.hear({tap: states[0, -1:] for tap, states in output.features.items()})
        row.prefill_seconds = self.now() - started

    def now(self) -> float:
        self.target.wait()
        return self.clock()
