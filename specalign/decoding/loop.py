"""The draft-and-verify loop. Plain decoding drafts nothing, and one request is a batch of one."""

import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Sequence

import torch

from specalign.decoding.draft import Draft, Proposer
from specalign.decoding.lookup import LookupProposer
from specalign.decoding.policies.adaptive import AdaptiveDraftPolicy
from specalign.decoding.policies.cost_model import CostModel, load_costs
from specalign.decoding.policies.fixed import FixedDraftPolicy
from specalign.decoding.rejection_sampler import BLOCK, RejectionSampler
from specalign.decoding.sampling import Sampler, SamplingParams
from specalign.decoding.sequence import DrafterState, Request, RequestOutput, Row
from specalign.decoding.shapes import NO_DRAFT, DraftShape
from specalign.target.pool import Line, Pool, PoolLine, StepInput, prefill, read_all
from specalign.target.runner import LAST_POSITION, ModelRunner
from specalign.utils.errors import require


class Decoder:
    def __init__(
        self,
        target: ModelRunner,
        proposer: Proposer | Sequence[Proposer] | None = None,
        shape: DraftShape = NO_DRAFT,
        clock: Callable[[], float] = time.perf_counter,
        rule: str = BLOCK,
        costs: CostModel | None = None,
    ) -> None:
        """Only a scheduled shape takes several proposers. Its costs are measured unless they are given."""
        proposers = [proposer] if isinstance(proposer, Proposer) else list(proposer or ())
        if shape.is_tree:
            require(proposers and proposers[0].drafts_trees, f"This drafter drafts only chains, not {shape}.")
            require(
                target.tree_unsupported_reason is None,
                f"{target.source.name} cannot verify {shape}: {target.tree_unsupported_reason}. Use a chain.",
            )
        self.target, self.clock, self.rejection_sampler = target, clock, RejectionSampler(target, rule)
        self.shape = shape.at_most(proposers[0].max_depth) if proposers else NO_DRAFT
        self._cache = target.request_cache
        self.policy = FixedDraftPolicy(target, proposers, self.shape)
        if self.shape.is_adaptive:
            models = [each for each in proposers if not isinstance(each, LookupProposer)]
            looks_up = shape.adds_lookup or len(models) < len(proposers)
            self.policy = AdaptiveDraftPolicy(target, models, costs or load_costs(target, models), looks_up)
        self.aux_layer_ids = tuple(dict.fromkeys(layer_id for each in proposers for layer_id in each.aux_layer_ids))
        self.kernel_path = {
            "linear": str(target.placement.linear),
            "layers": str(target.layer_path),
            "verify": str(self.rejection_sampler.path),
        }

    def decode(
        self,
        prompt: list[int],
        max_new_tokens: int,
        sampling: SamplingParams,
        stop_ids: Collection[int] = (),
        seed: int | None = None,
    ) -> RequestOutput:
        return self.decode_all([Request(prompt, max_new_tokens, sampling, stop_ids, seed)])[0]

    def decode_all(
        self, jobs: Sequence[Request], batch_size: int = 1, budget: int | None = None
    ) -> list[RequestOutput]:
        answers = {row.index: row.decoded() for row in self.run(jobs, batch_size, budget) if row.finish_reason}
        return [answers[index] for index in range(len(jobs))]

    @torch.inference_mode()
    def run(
        self, jobs: Sequence[Request], batch_size: int = 1, budget: int | None = None
    ) -> Generator[Row, None, None]:
        """Yields a row whenever it has grown. One that finishes gives its place to the next job.

        A scheduler puts at most `budget` tokens into a pass of the target.
        """
        pool = Pool() if min(batch_size, len(jobs)) > 1 else None
        waiting, rows = deque(enumerate(jobs)), list[Row]()
        self.policy.begin(jobs, budget)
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
        drafts = self.policy.draft(rows)
        steps = [StepInput(draft.tokens, row.line, draft.tree_mask) for row, draft in zip(rows, drafts, strict=True)]
        outputs = read_all(target, steps, self.aux_layer_ids)
        verdicts = self.rejection_sampler(rows, drafts, [output.logits[0] for output in outputs])
        self.policy.learn(verdicts)
        for row, draft, output, verdict in zip(rows, drafts, outputs, verdicts, strict=True):
            kept = {
                layer_id: states[0, target.tensor(verdict.path)] for layer_id, states in output.hidden_states.items()
            }
            row.advance(verdict, kept, draft.confidences)
        seconds = self.clock() - started
        for row in rows:
            row.note_time(seconds, len(rows))

    def _open(self, index: int, job: Request, line: Line) -> Row:
        end = min(len(job.prompt) + job.max_new_tokens, self.target.context_length)
        drafter_states = [
            DrafterState(each.fork(line) if isinstance(line, PoolLine) else each) for each in self.policy.proposers
        ]
        return Row(index, job, end, Sampler(job.sampling, self.target.device, job.seed), line, drafter_states)

    def _prefill(self, row: Row) -> None:
        started, prompt = self.now(), row.job.prompt
        output = prefill(self.target, prompt, row.line, self.aux_layer_ids, LAST_POSITION)
        (verdict,) = self.rejection_sampler([row], [Draft.chain(self.target.tensor(prompt[-1:]))], [output.logits[0]])
        row.emit(verdict.tokens)
        for drafter_state in row.drafter_states:
            drafter_state.proposer.start(
                prompt,
                {layer_id: output.hidden_states[layer_id][0, :-1] for layer_id in drafter_state.proposer.aux_layer_ids},
                row.sampler,
            )
            drafter_state.hear({layer_id: states[0, -1:] for layer_id, states in output.hidden_states.items()})
        row.prefill_seconds = self.now() - started

    def now(self) -> float:
        self.target.wait()
        return self.clock()
