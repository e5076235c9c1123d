"""The two inputs of a comparison: the candidates to measure, and the workload to measure them on."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from specalign.decoding.proposer import Proposer
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import NO_DRAFT, DraftShape
from specalign.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from specalign.engines.registry import OWN_DECODER
from specalign.evaluation.results import PLAIN_ID, DrafterId, Setup
from specalign.target.runner import ModelRunner


@dataclass(frozen=True, eq=False)
class Candidate:
    """A drafter to measure, and the draft shapes to measure it at. Candidates compare and hash by identity."""

    name: str
    method: str
    step: int | None
    load: Callable[[ModelRunner], Proposer | None]  # takes the target
    shapes: Sequence[DraftShape]  # the first is the chain at which all candidates are compared
    untrained: "Candidate | None" = None  # the draft model, or the step 0, that it was trained from
    is_replayed: bool = False  # drafts along recorded answers of the target, and is not timed
    trained_length: int | None = None  # tokens in its longest training example

    @property
    def drafter_id(self) -> DrafterId:
        return DrafterId(name=self.name, method=self.method, step=self.step)


PLAIN = Candidate(name=PLAIN_ID.name, method=PLAIN_ID.method, step=None, load=lambda _: None, shapes=[NO_DRAFT])


@dataclass(frozen=True)
class Workload:
    """The prompts that every candidate answers, and how the answers are decoded."""

    dataset: str  # its name in the report
    prompts: Sequence[list[int]]
    max_new_tokens: int
    sampling: SamplingParams
    stop_ids: Collection[int]
    seed: int  # each prompt is sampled with this plus its index
    is_timed: bool = True
    process_group: ProcessGroup = SINGLE_PROCESS
    replay_batch_size: int = 8  # for recording the target's answers
    categories: Sequence[str] = ()  # one for each prompt, or none

    def setup(self, drafter: DrafterId, shape: DraftShape, backend: str = OWN_DECODER) -> Setup:
        """Returns the fields of a result that say what was measured."""
        return Setup(
            name=drafter.name,
            method=drafter.method,
            step=drafter.step,
            draft_shape=str(shape),
            dataset=self.dataset,
            temperature=self.sampling.temperature,
            backend=backend,
        )
