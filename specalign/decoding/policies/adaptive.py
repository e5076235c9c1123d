"""Implements the adaptive draft policy, which chooses each round's drafter, draft depth and verified nodes.

The objective is tokens per second over many rounds. Drafting a further level, or verifying a further node, takes time
in which the decoder would otherwise generate tokens at its recent throughput. So the work is done only if

    expected extra accepted tokens > extra seconds * recent tokens per second

The left side comes from the drafters' confidences, calibrated against past acceptance (`acceptance_stats.py`). The
seconds come from timings made once on this machine (`cost_model.py`). The policy never reads a clock, so a busy machine
does not change its choices. No choice changes the output's distribution.

A round has these steps. `draft` takes the first five, and `record_results` the last.

1. Estimate the time of the target's forward pass for every number of drafted tokens (`round_costs.py`).
2. If prompt lookup is on, build each sequence's lookup tree, which is taken to cost no time.
3. Choose at most one drafter for each sequence: the one that has lately saved the most time on it, with a bonus for
   being little tried. None runs if lookup is confident, or if the time budget is used up (`speed_stats.py`).
4. Draft the first level, and then further ones while they meet the rule above (`expansion.py`) and fit in the time
   budget. Merge the draft with the lookup tree, and estimate the probability that each node is accepted.
5. Rank the nodes of the whole batch by that probability, and verify as many as meet the rule (`node_selection.py`).
6. After verification, update the calibrations, each drafter's savings, the throughput and the time budget. The
   throughput is the tokens of recent rounds, divided by the cost model's time for those rounds.

Times are in seconds or in plain steps. A plain step is the time of a round with no drafts. It generates one token for
each sequence, so an accepted token saves its sequence one plain step. With B sequences, each one's unit is a plain
step / B, and the time budget changes by the mean of their savings.
"""

from collections import abc
from weakref import WeakKeyDictionary

from specalign.decoding.draft import Draft, VerifyResult
from specalign.decoding.draft_tree import Node, NodeSource, likeliest_chain, merge_trees, prune_tree, tree_from_draft
from specalign.decoding.policies.acceptance_stats import AcceptanceStats
from specalign.decoding.policies.base import DraftPolicy
from specalign.decoding.policies.cost_model import CostModel, DraftCost
from specalign.decoding.policies.expansion import CostAwareExpansion
from specalign.decoding.policies.node_selection import select_nodes
from specalign.decoding.policies.round_costs import RoundCosts
from specalign.decoding.policies.sequence_plan import SequenceHistory, SequencePlan
from specalign.decoding.policies.speed_stats import DrafterStats, SpeedStats
from specalign.decoding.proposer import Proposer
from specalign.decoding.request import Request
from specalign.decoding.sequence import Sequence
from specalign.decoding.shapes import LARGEST_TREE, LONGEST_CHAIN, DraftShape
from specalign.target.runner import ModelRunner

# No drafter runs if lookup's next token has at least this acceptance probability.
_SKIP_DRAFTER_PROBABILITY = 0.85

# A sampling request merges lookup's tree with its draft only if lookup's next token is likelier than this. Merging has
# a price there: a merged tree has no draft distribution, so it cannot use the min(1, p/q) test, which accepts more.
_MERGE_WHEN_SAMPLING_PROBABILITY = 0.5

# Lookup proposes no node whose path has a lower confidence.
_MIN_LOOKUP_CONFIDENCE = 0.02

# A drafter's largest tree, merged with lookup's.
_MAX_NODES_PER_SEQUENCE = 2 * LARGEST_TREE.num_nodes


class AdaptiveDraftPolicy(DraftPolicy):
    """Drafts and verifies only what is expected to raise the decoder's tokens per second."""

    def __init__(self, target: ModelRunner, proposers: list[Proposer], costs: CostModel, use_lookup: bool) -> None:
        super().__init__(target, proposers)
        self._cost_model = costs
        self._use_lookup = use_lookup
        self._target_verifies_trees = target.tree_unsupported_reason is None
        self._histories: WeakKeyDictionary[Sequence, SequenceHistory] = WeakKeyDictionary()
        self._verification_budget: int | None = None

        # The current round's state, which `draft` sets and `record_results` reads.
        self._round_costs: RoundCosts
        self._plans: list[SequencePlan] = []

        self.reset()

    def reset(self) -> None:
        # These last from one call of the decoder to the next.
        self._persistent_acceptance = AcceptanceStats()
        self._persistent_speed = SpeedStats()
        # These are in use in the current call.
        self._acceptance = self._persistent_acceptance
        self._speed = self._persistent_speed

    def start(self, requests: abc.Sequence[Request], verification_budget: int | None) -> None:
        self._verification_budget = verification_budget
        if any(request.seed is not None and not request.sampling.is_greedy for request in requests):
            # The drafts decide which random number is used for which token. For a seed to give the same output every
            # time, they must not depend on earlier calls.
            self._acceptance = AcceptanceStats()
            self._speed = SpeedStats()
        else:
            self._acceptance = self._persistent_acceptance
            self._speed = self._persistent_speed

    def draft(self, sequences: list[Sequence]) -> list[Draft]:
        # Step 1.
        max_nodes = _MAX_NODES_PER_SEQUENCE * len(sequences)
        context_lengths = [len(sequence.token_ids) for sequence in sequences]
        self._round_costs = RoundCosts.estimate(
            self._cost_model.target, context_lengths, max_nodes, self._speed.speedup
        )
        if self._verification_budget:
            # Each sequence's anchor token counts towards the budget.
            max_nodes = min(max_nodes, self._verification_budget - len(sequences))

        # Steps 2 and 3.
        self._plans = [self._plan_with_lookup(sequence) for sequence in sequences]
        if max_nodes:
            for plan in self._plans:
                plan.drafter_index = self._choose_drafter(plan)

        # Step 4.
        for drafter_index in range(len(self.proposers)):
            drafter_plans = [plan for plan in self._plans if plan.drafter_index == drafter_index]
            if drafter_plans:
                self._run_drafter(drafter_index, drafter_plans)

        # Step 5.
        selections = select_nodes(
            trees=[plan.candidate_tree for plan in self._plans],
            is_sampled=[plan.sampled_chain is not None for plan in self._plans],
            costs=self._round_costs,
            max_nodes=max_nodes,
        )
        for plan, node_indices in zip(self._plans, selections, strict=True):
            plan.selected_tree = prune_tree(plan.candidate_tree, node_indices)
        return [plan.to_draft(self.target.tensor) for plan in self._plans]

    def _plan_with_lookup(self, sequence: Sequence) -> SequencePlan:
        """Starts a sequence's plan with lookup's tree as the candidates. With lookup off, that is the root alone."""
        if sequence not in self._histories:
            self._histories[sequence] = SequenceHistory([DrafterStats() for _ in self.proposers])
        history = self._histories[sequence]

        if self._use_lookup:
            shape = LARGEST_TREE if self._target_verifies_trees else LONGEST_CHAIN
            shape = shape.at_most(sequence.max_draft_depth)
            lookup_tree = history.suffix_matcher.build_tree(sequence.token_ids, shape, _MIN_LOOKUP_CONFIDENCE)
        else:
            lookup_tree = [Node(sequence.token_ids[-1])]

        plan = SequencePlan(sequence, history, lookup_tree=lookup_tree, candidate_tree=lookup_tree)
        self._acceptance.set_path_probabilities(lookup_tree, plan.lookup_key)
        plan.lookup_probability = max((node.path_probability for node in lookup_tree[1:]), default=0.0)
        merge_threshold = 0.0 if plan.is_greedy else _MERGE_WHEN_SAMPLING_PROBABILITY
        plan.merges_lookup = plan.lookup_probability > merge_threshold
        return plan

    def _choose_drafter(self, plan: SequencePlan) -> int | None:
        """Returns the index of the drafter to run for a sequence, or None to run none."""
        if not plan.sequence.max_draft_depth or plan.lookup_probability >= _SKIP_DRAFTER_PROBABILITY:
            return None

        # A drafter must first catch up on the tokens that were generated without it, and the time budget must cover
        # that. With a budget of zero or less no drafter qualifies, which is how the policy backs off.
        # Catching up happens once, so it may use the whole batch's budget.
        batch_budget_seconds = self._speed.time_budget * self._round_costs.plain_step_seconds
        drafter_stats = plan.history.drafter_stats
        affordable = [
            index
            for index, stats in enumerate(drafter_stats)
            if stats.num_tokens_behind * self._cost_model.drafters[index].catch_up_seconds < batch_budget_seconds
        ]
        return max(affordable, key=lambda index: drafter_stats[index].optimistic_savings, default=None)

    def _run_drafter(self, drafter_index: int, plans: list[SequencePlan]) -> None:
        """Runs one drafter for all the sequences that chose it, and sets their candidate trees."""
        proposer = self.proposers[drafter_index]
        cost = self._cost_model.drafters[drafter_index]
        if proposer.batches_drafts:
            cost = cost.per_sequence(batch_size=len(plans))
        max_depth = min(proposer.max_depth, self._max_affordable_depth(cost))
        num_other_nodes = round((len(self._plans) - 1) * self._speed.mean_nodes_per_sequence)

        expansions = []
        draft_requests = []
        for plan in plans:
            sequence = plan.sequence
            shape = self._largest_shape(proposer, plan).at_most(min(max_depth, sequence.max_draft_depth))
            expansion = CostAwareExpansion(
                costs=self._round_costs,
                num_other_nodes=num_other_nodes,
                level_seconds=cost.next_level_seconds,
                calibration=self._acceptance.calibration(plan.drafter_key, NodeSource.DRAFTER),
                mean_best_acceptance=self._acceptance.mean_best_acceptance(plan.drafter_key),
            )
            drafter_state = sequence.drafter_states[drafter_index]
            expansions.append(expansion)
            draft_requests.append(drafter_state.make_draft_request(sequence.token_ids, shape, expansion))

        drafts = proposer.propose_all(draft_requests)

        for plan, expansion, draft in zip(plans, expansions, drafts, strict=True):
            num_tokens_behind = plan.history.drafter_stats[drafter_index].num_tokens_behind
            plan.draft_seconds = (
                cost.first_level_seconds
                + expansion.num_expansions * cost.next_level_seconds
                + num_tokens_behind * cost.catch_up_seconds
            )
            for probability in expansion.best_acceptance_by_level:
                self._acceptance.record_best_acceptance(plan.drafter_key, probability)
            self._set_candidates(plan, draft)

    def _max_affordable_depth(self, cost: DraftCost) -> int:
        """Caps the depth, so that one overconfident draft cannot lose much more than the time budget."""
        seconds_per_level = cost.next_level_seconds + self._round_costs.mean_seconds_per_early_node
        # Every sequence of the batch may draft this deep, so each gets its share of the budget.
        sequence_budget_seconds = self._speed.time_budget * self._round_costs.plain_step_seconds_per_sequence
        return max(1, int(sequence_budget_seconds / max(seconds_per_level, 1e-9)))

    def _largest_shape(self, proposer: Proposer, plan: SequencePlan) -> DraftShape:
        """Prefers a chain where it can be sampled and verified with the min(1, p/q) test, and otherwise a tree."""
        samples_chain = proposer.can_sample_chains and not plan.is_greedy and not plan.merges_lookup
        if proposer.drafts_trees and self._target_verifies_trees and not samples_chain:
            return LARGEST_TREE
        return LONGEST_CHAIN

    def _set_candidates(self, plan: SequencePlan, draft: Draft) -> None:
        """Makes a drafter's draft the plan's candidate tree, merged with lookup's tree or in place of it."""
        tree = tree_from_draft(draft)
        if plan.merges_lookup:
            tree = merge_trees(tree, plan.lookup_tree)
        elif draft.logits is not None:
            plan.sampled_chain = draft

        self._acceptance.set_path_probabilities(tree, plan.drafter_key)
        plan.candidate_tree = tree if self._target_verifies_trees else likeliest_chain(tree)

    def record_results(self, results: list[VerifyResult]) -> None:
        # Step 6.
        plans = self._plans
        costs = self._round_costs
        num_nodes = sum(len(plan.selected_tree) - 1 for plan in plans)
        target_seconds = costs.target_seconds[num_nodes]
        seconds_per_node = (target_seconds - costs.plain_step_seconds) / max(1, num_nodes)

        savings = []
        for plan, result in zip(plans, results, strict=True):
            self._acceptance.record_outcome(plan.lookup_tree, plan.lookup_key, result.tokens)
            for drafter_index, stats in enumerate(plan.history.drafter_stats):
                if drafter_index == plan.drafter_index:
                    savings.append(self._record_draft(drafter_index, plan, result, seconds_per_node))
                else:
                    stats.record_skipped_round(num_new_tokens=len(result.tokens))

        round_seconds = target_seconds + sum(plan.draft_seconds for plan in plans)
        self._speed.record_round(
            tokens_per_sequence=sum(len(result.tokens) for result in results) / len(plans),
            nodes_per_sequence=num_nodes / len(plans),
            plain_steps=round_seconds / costs.plain_step_seconds,
            steps_saved=sum(savings) / len(plans) if savings else None,
        )
        self._plans = []

    def _record_draft(
        self, drafter_index: int, plan: SequencePlan, result: VerifyResult, seconds_per_node: float
    ) -> float:
        """Updates the drafter that ran for a sequence, and returns the plain steps it saved. A loss is negative."""
        # A token drafted by argmax or top-k is accepted exactly if the target generates it, so its outcome is known
        # even if it was not verified. A sampled token's outcome is known only if it went through rejection sampling.
        tree_with_outcomes = plan.candidate_tree if plan.sampled_chain is None else plan.selected_tree
        self._acceptance.record_outcome(tree_with_outcomes, plan.drafter_key, result.tokens)

        accepted_sources = [plan.selected_tree[node].source for node in result.path[1:]]
        num_from_lookup_alone = accepted_sources.count(NodeSource.LOOKUP)
        proposer = plan.sequence.drafter_states[drafter_index].proposer
        proposer.rollback(len(accepted_sources) - num_from_lookup_alone)

        # A node that lookup proposed too counts neither as the drafter's gain nor as its cost.
        num_verified = sum(node.source == NodeSource.DRAFTER for node in plan.selected_tree[1:])
        num_accepted = accepted_sources.count(NodeSource.DRAFTER)
        seconds_spent = plan.draft_seconds + seconds_per_node * num_verified
        steps_saved = num_accepted - seconds_spent / self._round_costs.plain_step_seconds_per_sequence

        plan.history.drafter_stats[drafter_index].record_draft(steps_saved, num_tokens_behind=num_from_lookup_alone)
        return steps_saved
