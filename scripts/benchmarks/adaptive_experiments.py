"""Builds the decoders that each experiment of adaptive.py compares."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from benchmarking import with_own_cache

from specalign.decoding.lookup import LookupProposer
from specalign.decoding.loop import Decoder
from specalign.decoding.proposer import Proposer
from specalign.decoding.rejection_sampler import BLOCK, TOKEN
from specalign.decoding.sequence import Sequence as RunningSequence
from specalign.decoding.shapes import AUTO, DraftShape
from specalign.drafters.common.draft_model_proposer import DraftModelProposer
from specalign.drafters.method import DraftModelMethod
from specalign.drafters.registry import get_method
from specalign.drafters.ssd.proposer import SSDProposer, SSDReport
from specalign.drafters.stored import StoredDrafter
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource
from specalign.target.weights import load_weights
from specalign.utils.errors import UserError

# By the name of their row in the table. The first is the baseline that the others are compared with.
Decoders = dict[str, Decoder]


@dataclass(frozen=True)
class ExperimentSettings:
    """Holds the command-line options that choose the decoders."""

    drafter: str  # a folder or a Hub id
    shapes: Sequence[str]
    fan_outs: Sequence[int]  # for SSD


class RecordingSSDProposer(SSDProposer):
    """Keeps the report of every request, where `SSDProposer` keeps only the latest."""

    def __init__(self, drafter: StoredDrafter, target: ModelRunner, depth: int, fan_out: int) -> None:
        method = get_method(drafter.method)
        if not isinstance(method, DraftModelMethod):
            raise UserError(f"SSD needs a draft model, and {drafter.folder} holds a drafter of {drafter.method}.")

        self._reports: list[SSDReport] = []
        super().__init__(
            method, drafter.folder, target, placement=target.placement, depth=depth, num_outcomes=fan_out, damping=1.0
        )

    def finish(self, sequence: RunningSequence) -> None:
        super().finish(sequence)
        self._reports.append(replace(self.report))

    def total_report(self) -> SSDReport:
        """Sums the reports of all requests but the first, which is the warm-up."""
        reports = self._reports[1:]
        return SSDReport(
            num_rounds=sum(report.num_rounds for report in reports),
            num_hits=sum(report.num_hits for report in reports),
            waited_seconds=sum(report.waited_seconds for report in reports),
            miss_seconds=sum(report.miss_seconds for report in reports),
            failure=self.report.failure,
        )


def draft_shape_decoders(target: ModelRunner, settings: ExperimentSettings) -> Decoders:
    """Builds a plain decoder, and one with the drafter at each draft shape."""
    drafter = StoredDrafter.find(settings.drafter)
    return _plain_and_each_shape(target, drafter.load, settings.shapes)


def useless_drafter_decoders(target: ModelRunner, settings: ExperimentSettings) -> Decoders:
    """Builds the same decoders, after shuffling the rows of the draft model's LM head.

    The draft model is then as slow and as confident as before, but its tokens are rejected.
    """
    source = ModelSource.find(settings.drafter)
    model = load_weights(source, target.placement.device, target.placement.dtype)

    # The head is copied, since it may be tied to the embedding.
    head = copy.deepcopy(model.get_output_embeddings())
    permutation = torch.randperm(len(head.weight), generator=torch.manual_seed(0))
    head.weight.data = head.weight[permutation]
    model.set_output_embeddings(head)

    draft_model = ModelRunner.for_inference(model, source, target.placement)
    return _plain_and_each_shape(target, lambda _: DraftModelProposer(with_own_cache(draft_model)), settings.shapes)


def lookup_decoders(target: ModelRunner, settings: ExperimentSettings) -> Decoders:
    """Builds the decoders of `draft_shape_decoders`, and one that drafts by prompt lookup alone."""
    decoders = draft_shape_decoders(target, settings)
    decoders["lookup alone"] = Decoder(with_own_cache(target), LookupProposer(), AUTO)
    return decoders


def verification_rule_decoders(target: ModelRunner, settings: ExperimentSettings) -> Decoders:
    """Builds one decoder with token-wise rejection sampling and one with block verification, at the first shape."""
    drafter = StoredDrafter.find(settings.drafter)
    shape = DraftShape.parse(settings.shapes[0])
    return {rule: Decoder(with_own_cache(target), drafter.load(target), shape, rule=rule) for rule in (TOKEN, BLOCK)}


def ssd_decoders(target: ModelRunner, settings: ExperimentSettings) -> Decoders:
    """Builds the decoders of `draft_shape_decoders`, and one with SSD at the first shape for each fan-out."""
    decoders = draft_shape_decoders(target, settings)
    drafter = StoredDrafter.find(settings.drafter)
    shape = DraftShape.parse(settings.shapes[0])

    for fan_out in settings.fan_outs:
        proposer = RecordingSSDProposer(drafter, target, depth=shape.depth, fan_out=fan_out)
        decoders[f"SSD, fan-out {fan_out}"] = Decoder(target, proposer, shape)
    return decoders


# By their names on the command line.
EXPERIMENTS = {
    "lengths": draft_shape_decoders,
    "useless": useless_drafter_decoders,
    "lookup": lookup_decoders,
    "rules": verification_rule_decoders,
    "ssd": ssd_decoders,
}


def _plain_and_each_shape(
    target: ModelRunner, load_proposer: Callable[[ModelRunner], Proposer], shapes: Sequence[str]
) -> Decoders:
    speculative = {}
    for shape in shapes:
        speculative[shape] = Decoder(with_own_cache(target), load_proposer(target), DraftShape.parse(shape))
    return {"plain": Decoder(target)} | speculative
