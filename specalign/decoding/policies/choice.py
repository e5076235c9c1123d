"""Makes the draft policy that a draft shape asks for."""

from specalign.decoding.lookup import LookupProposer
from specalign.decoding.policies.adaptive import AdaptiveDraftPolicy
from specalign.decoding.policies.base import DraftPolicy
from specalign.decoding.policies.cost_files import load_costs
from specalign.decoding.policies.cost_model import CostModel
from specalign.decoding.policies.fixed import FixedDraftPolicy
from specalign.decoding.proposer import Proposer
from specalign.decoding.shapes import NO_DRAFT, DraftShape
from specalign.target.runner import ModelRunner
from specalign.utils.errors import require


def make_policy(
    target: ModelRunner, proposers: list[Proposer], shape: DraftShape, costs: CostModel | None
) -> DraftPolicy:
    """Raises `UserError` if the drafter or the target cannot take the shape."""
    if shape.is_tree:
        require(proposers and proposers[0].drafts_trees, f"This drafter drafts only chains, not {shape}.")
        require(
            target.tree_unsupported_reason is None,
            f"{target.source.name} cannot verify {shape}: {target.tree_unsupported_reason}. Use a chain.",
        )

    if not proposers:
        return FixedDraftPolicy(target, None, NO_DRAFT)
    if not shape.is_adaptive:
        return FixedDraftPolicy(target, proposers[0], shape)

    # The adaptive policy runs lookup itself, alongside the drafter that it chooses.
    model_proposers = [proposer for proposer in proposers if not isinstance(proposer, LookupProposer)]
    use_lookup = shape.adds_lookup or len(model_proposers) < len(proposers)
    if costs is not None:
        return AdaptiveDraftPolicy(target, model_proposers, costs, use_lookup)
    measured = load_costs(target, model_proposers)
    return AdaptiveDraftPolicy(target, model_proposers, measured, use_lookup, corrects_costs=True)
