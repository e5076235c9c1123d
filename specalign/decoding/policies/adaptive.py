"""Chooses, in each round and for each row, who drafts, how far, and which of the nodes are verified."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from specalign.decoding.draft import Draft, DraftRequest, Proposer
from specalign.decoding.draft_tree import (
    DRAFTED,
    FOUND,
    DraftTree,
    Node,
    as_draft,
    joined,
    likeliest_chain,
    pruned,
    sketch_of,
)
from specalign.decoding.lookup import Suffixes
from specalign.decoding.policies.acceptance_stats import AcceptanceStats, DrafterStats
from specalign.decoding.policies.cost_model import CostModel
from specalign.decoding.policies.draft_budget import LOOKAHEAD, Guide, RoundCosts, share
from specalign.decoding.policies.fixed import FixedDraftPolicy
from specalign.decoding.sequence import Request, Row, VerifyResult
from specalign.decoding.shapes import AUTO, LARGEST_TREE, LONGEST_CHAIN
from specalign.target.runner import ModelRunner

# Lookup's chance for the next token: above the first no drafter runs, and above the second it is worth giving up
# the ratio test, which a joined tree cannot have.
_SURE, _WORTH_JOINING = 0.85, 0.5
_LEAST_CONFIDENCE = 0.02  # of a path that lookup offers


@dataclass
class _Memory:
    """Of one row."""

    standings: list[DrafterStats]
    suffixes: Suffixes = field(default_factory=Suffixes)


@dataclass
class _Plan:
    """One row's round."""

    row: Row
    memory: _Memory
    found: DraftTree  # by lookup
    nodes: DraftTree  # those on offer
    drafter: int | None = None
    is_joined: bool = False
    sampled: Draft | None = None  # a chain for the ratio test
    seconds: float = 0.0  # of drafting
    verified: DraftTree = field(default_factory=list)

    def kind(self, drafter: int | None) -> tuple[int | None, bool, bool]:
        """Drafts of one kind share a calibration."""
        return drafter, self.row.job.sampling.is_greedy, drafter is not None and self.is_joined


class AdaptiveDraftPolicy(FixedDraftPolicy):
    def __init__(self, target: ModelRunner, proposers: Sequence[Proposer], costs: CostModel, looks_up: bool) -> None:
        super().__init__(target, proposers, AUTO)
        self._costs, self._looks_up, self._takes_trees = costs, looks_up, target.tree_unsupported_reason is None
        self._memories: WeakKeyDictionary[Row, _Memory] = WeakKeyDictionary()
        self.reset()

    def reset(self) -> None:
        self._lasting = self.experience = AcceptanceStats()

    def begin(self, jobs: Sequence[Request], budget: int | None) -> None:
        # The schedule decides which random numbers go where, so a seeded call must not depend on earlier calls.
        is_seeded = any(job.seed is not None and not job.sampling.is_greedy for job in jobs)
        self.experience, self._budget = AcceptanceStats() if is_seeded else self._lasting, budget

    def draft(self, rows: Sequence[Row]) -> list[Draft]:
        limit = 2 * LARGEST_TREE.num_nodes * len(rows)
        curve = self._costs.target.curve([len(row.sequence) for row in rows], limit + LOOKAHEAD + 1)
        self._prices = RoundCosts(curve, self.experience.speedup * len(rows) / curve[0])
        limit = min(limit, self._budget - len(rows)) if self._budget else limit
        self._plain_seconds = curve[0] / len(rows)  # of a token
        self._plans = plans = [self._plan(row, curve[0] if limit else 0.0) for row in rows]
        for drafter in range(len(self.proposers)):
            if own := [plan for plan in plans if plan.drafter == drafter]:
                self._run_drafter(drafter, own, round((len(rows) - 1) * self.experience.nodes_a_row))
        sampled, drafts = [plan.sampled is not None for plan in plans], []
        for plan, kept in zip(plans, share([plan.nodes for plan in plans], sampled, self._prices, limit), strict=True):
            nodes = plan.verified = pruned(plan.nodes, kept)
            drafts.append(plan.sampled.cut(len(kept) - 1) if plan.sampled else as_draft(nodes, self.target.tensor))
        return drafts

    def _plan(self, row: Row, plain_seconds: float) -> _Plan:
        """Looks up, and routes the row to the most promising drafter that the credit can pay to catch up."""
        if row not in self._memories:
            self._memories[row] = _Memory([DrafterStats() for _ in self.proposers])
        memory, found = self._memories[row], [Node(row.sequence[-1])]
        if self._looks_up:
            shape = (LARGEST_TREE if self._takes_trees else LONGEST_CHAIN).at_most(row.room)
            found = memory.suffixes.sketch(row.sequence, shape, _LEAST_CONFIDENCE)
        plan = _Plan(row, memory, found, found)
        self.experience.rate(found, plan.kind(None))
        chance = max((node.survival for node in found[1:]), default=0.0)
        plan.is_joined = chance > (0 if row.job.sampling.is_greedy else _WORTH_JOINING)
        affordable = [
            drafter
            for drafter, standing in enumerate(memory.standings)
            if standing.backlog * self._costs.drafters[drafter].token < self.experience.credit * plain_seconds
        ]
        if row.room and chance < _SURE:
            plan.drafter = max(affordable, key=lambda drafter: memory.standings[drafter].promise, default=None)
        return plan

    def _run_drafter(self, drafter: int, plans: Sequence[_Plan], num_others: int) -> None:
        proposer, cost, experience = self.proposers[drafter], self._costs.drafters[drafter], self.experience
        first, step = cost.first, cost.step
        if proposer.batches_drafts:
            first, step = (min(each, (each + (len(plans) - 1) * cost.token) / len(plans)) for each in (first, step))
        # A draft stakes no more than the credit, so that one boast cannot put a drafter in debt for long.
        level = step + (self._prices.curve[LOOKAHEAD] - self._prices.curve[0]) / LOOKAHEAD
        reach = max(1, int(experience.credit * self._plain_seconds / max(level, 1e-9)))
        calls, guides = list[DraftRequest](), list[Guide]()
        for plan in plans:
            kind, row = plan.kind(drafter), plan.row
            is_chosen = row.job.sampling.is_greedy or plan.is_joined or not proposer.can_sample_chains
            shape = LARGEST_TREE if is_chosen and proposer.drafts_trees and self._takes_trees else LONGEST_CHAIN
            chance = experience.calibrations[kind, DRAFTED].chance
            guides.append(Guide(self._prices, num_others, step, chance, experience.usual_chances[kind]))
            shape = shape.at_most(min(row.room, proposer.max_depth, reach))
            calls.append(row.drafter_states[drafter].call(row.sequence, shape, guides[-1]))
        for plan, guide, draft in zip(plans, guides, proposer.propose_all(calls), strict=True):
            plan.seconds = first + guide.num_steps * step + plan.memory.standings[drafter].backlog * cost.token
            for best in guide.best_chances:
                experience.note_chance(plan.kind(drafter), best)
            plan.nodes = joined(sketch_of(draft), plan.found) if plan.is_joined else sketch_of(draft)
            plan.sampled = draft if draft.logits is not None and not plan.is_joined else None
            experience.rate(plan.nodes, plan.kind(drafter))
            plan.nodes = plan.nodes if self._takes_trees else likeliest_chain(plan.nodes)

    def learn(self, verdicts: Sequence[VerifyResult]) -> None:
        plans, curve, experience = self._plans, self._prices.curve, self.experience
        num_nodes = sum(len(plan.verified) - 1 for plan in plans)
        per_node = (curve[num_nodes] - curve[0]) / max(1, num_nodes)
        profits = []
        for plan, verdict in zip(plans, verdicts, strict=True):
            experience.observe(plan.found, plan.kind(None), verdict.tokens)
            accepted, profit = [plan.verified[node].source for node in verdict.path[1:]], None
            if plan.drafter is not None:
                judged = plan.verified if plan.sampled else plan.nodes
                experience.observe(judged, plan.kind(plan.drafter), verdict.tokens)
                plan.row.drafter_states[plan.drafter].proposer.rollback(len(accepted) - accepted.count(FOUND))
                # What lookup had too is neither the drafter's gain nor its cost.
                seconds = plan.seconds + per_node * sum(node.source == DRAFTED for node in plan.verified[1:])
                profits.append(profit := accepted.count(DRAFTED) - seconds / self._plain_seconds)
            for drafter, standing in enumerate(plan.memory.standings):
                has_drafted = drafter == plan.drafter
                standing.note(profit if has_drafted else None)
                standing.backlog = accepted.count(FOUND) if has_drafted else standing.backlog + len(verdict.tokens)
        tokens = sum(len(verdict.tokens) for verdict in verdicts) / len(plans)
        rounds = (curve[num_nodes] + sum(plan.seconds for plan in plans)) / curve[0]
        experience.note_round(tokens, rounds, num_nodes / len(plans), sum(profits) / len(plans) if profits else None)
        self._plans = []
