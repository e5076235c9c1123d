"""Implements the adaptive draft policy, which chooses each round's drafter, draft depth and verified nodes.

The objective is tokens per second over many rounds. Drafting a further level, or verifying a further node, takes time
in which the decoder would otherwise generate tokens at its recent throughput. So the work is done only if

    expected extra accepted tokens > extra seconds * recent tokens per second

The tokens on both sides are those of one sequence, averaged over the batch, since all its drafts have one size. The
seconds come from timings made once on this machine (`cost_model.py`). For a single sequence on a CPU, the target's are
corrected from its recent passes (`pass_times.py`). No choice changes the output's distribution.

`plan` takes these steps on the host, from the figures of earlier rounds:

1. Estimate the time of the target's forward pass for every number of drafted tokens (`round_costs.py`).
2. If prompt lookup is on, build each sequence's lookup tree, which is taken to cost no time.
3. Forecast each drafter's best shape (`forecast.py`). No drafter runs if none is expected to pay, if lookup is
   confident, or if the time budget is used up (`speed_stats.py`). Otherwise each sequence takes the drafter that has
   lately saved the most time on it, with a bonus for being little tried.

`draft` then runs on the device (`draft_step.py`):

4. Draft that shape, and merge it with the lookup tree. Calibrate the confidences into acceptance probabilities, and
   keep each sequence's likeliest nodes (`candidates.py`).

`record_results` learns from the one read at the end of the round:

5. Update the calibrations, the forecasts, the throughput, the time budget and each drafter's savings
   (`drafter_savings.py`).

Where reading a tensor costs nothing, as on a CPU, step 4 does better than the forecast. It decides on each level from
the confidences of the one before (`expansion.py`), and on the number of nodes from the finished draft.
A single sequence's tree is then built on the host (`host_tree.py`).

Times are in seconds or in plain steps. A plain step is the time of a round with no drafts. It generates one token for
each sequence, so an accepted token saves its sequence one plain step.
"""

from collections import abc
from typing import Any

import torch

from specalign.decoding.batch import Batch, RoundInputs
from specalign.decoding.draft import Draft, VerifyResult
from specalign.decoding.draft_tree import Node
from specalign.decoding.drafter_runner import DrafterCall, DrafterRunner
from specalign.decoding.policies.acceptance_stats import AcceptanceStats, CalibrationKey
from specalign.decoding.policies.base import DraftPlan, DraftPolicy
from specalign.decoding.policies.cost_model import CostModel
from specalign.decoding.policies.draft_step import DraftStep
from specalign.decoding.policies.drafter_savings import DrafterSavings
from specalign.decoding.policies.feedback import rows_to_learn_from
from specalign.decoding.policies.forecast import SIZES, Forecast
from specalign.decoding.policies.host_tree import HostTreeBuilder
from specalign.decoding.policies.lookup_trees import LookupTrees
from specalign.decoding.policies.node_selection import count_with_best_net_gain
from specalign.decoding.policies.pass_times import PassTimeCorrection
from specalign.decoding.policies.round_costs import RoundCosts
from specalign.decoding.policies.round_state import RoundState
from specalign.decoding.policies.speed_stats import SpeedStats
from specalign.decoding.proposer import Proposer
from specalign.decoding.request import Request
from specalign.decoding.sequence import Sequence
from specalign.decoding.shapes import AUTO, LARGEST_TREE, LONGEST_CHAIN, LONGEST_RECURRENT_CHAIN, DraftShape
from specalign.target.runner import ModelRunner
from specalign.utils.tensors import to_device

# No drafter runs if lookup's next token has at least this acceptance probability, on average over the batch.
_SKIP_DRAFTER_PROBABILITY = 0.85

# When sampling, lookup's tree is merged with a draft only if lookup's next token is likelier than this. Merging has a
# price there: a merged tree has no draft distribution, so it cannot use the min(1, p/q) test, which accepts more.
_MERGE_WHEN_SAMPLING_PROBABILITY = 0.5

# On a CPU, a batch drafts only for a forecast net gain of this many tokens a sequence. The timings leave out selecting,
# verifying and moving the nodes, which there takes about this fraction of a plain step.
_MIN_BATCH_GAIN = 0.15

# Lookup's best size changes in every round, so a captured round chooses among few, to need few graphs.
_CAPTURED_LOOKUP_SIZES = (2, 8, 32)


class AdaptiveDraftPolicy(DraftPolicy):
    """Drafts and verifies only what is expected to raise the decoder's tokens per second."""

    def __init__(
        self,
        target: ModelRunner,
        proposers: list[Proposer],
        costs: CostModel,
        use_lookup: bool,
        corrects_costs: bool = False,
    ) -> None:
        is_recurrent = target.is_recurrent or any(proposer.is_recurrent for proposer in proposers)
        super().__init__(target, proposers, LONGEST_RECURRENT_CHAIN if is_recurrent else LARGEST_TREE)
        self._cost_model = costs
        self._corrects_costs = corrects_costs and target.reads_are_free
        self._verifies_trees = target.tree_unsupported_reason is None
        self._lookup = LookupTrees(LARGEST_TREE if self._verifies_trees else LONGEST_CHAIN) if use_lookup else None
        self._savings = DrafterSavings(self.drafters)
        self._verification_budget: int | None = None
        self._round: RoundState
        self.reset()

    def reset(self) -> None:
        # These last from one call of the decoder to the next.
        self._persistent_acceptance = self._new_acceptance_stats()
        self._persistent_speed = SpeedStats()
        self._persistent_correction = PassTimeCorrection() if self._corrects_costs else None
        # These are in use in the current call.
        self._correction = self._persistent_correction
        self._acceptance = self._persistent_acceptance
        self._speed = self._persistent_speed

    def start(self, requests: abc.Sequence[Request], verification_budget: int | None) -> None:
        self._verification_budget = verification_budget
        if any(request.seed is not None and not request.sampling.is_greedy for request in requests):
            # A sampled chain's length affects its tokens. For a seed to give the same output every time, the lengths
            # must not depend on earlier calls, or on a clock.
            self._correction = None
            self._acceptance = self._new_acceptance_stats()
            self._speed = SpeedStats()
        else:
            self._correction = self._persistent_correction
            self._acceptance = self._persistent_acceptance
            self._speed = self._persistent_speed

    def _new_acceptance_stats(self) -> AcceptanceStats:
        return AcceptanceStats([proposer.greedy_calibration for proposer in self.proposers])

    def finish(self, sequence: Sequence) -> None:
        super().finish(sequence)
        self._savings.forget(sequence)
        if self._lookup:
            self._lookup.forget(sequence)

    def plan(self, batch: Batch) -> DraftPlan:
        # Step 1.
        self._round = self._start_round(batch)
        max_nodes = self._round.max_nodes

        # Step 2.
        lookup_probability = self._lookup.build(batch, self._acceptance) if self._lookup else 0.0
        is_likely = lookup_probability > _MERGE_WHEN_SAMPLING_PROBABILITY
        merges_lookup = self._verifies_trees and lookup_probability > 0 and (batch.sampling.is_greedy or is_likely)
        lookup_suffices = lookup_probability >= _SKIP_DRAFTER_PROBABILITY or (is_likely and not self._verifies_trees)

        # Step 3.
        forecasts = {} if lookup_suffices or not max_nodes else self._forecast_drafters(batch, merges_lookup)
        if forecasts:
            return self._plan_with_drafters(batch, forecasts, merges_lookup)
        return self._plan_without_drafters(batch)

    def _start_round(self, batch: Batch) -> RoundState:
        max_nodes = self.largest_shape.num_nodes
        if self._verification_budget:
            # Each sequence's anchor token counts towards the budget.
            max_nodes = min(max_nodes, self._verification_budget // batch.size - 1)

        costs = RoundCosts.estimate(self._cost_model.target, batch, self._speed.speedup)
        if self._correction is None or batch.size > 1:
            return RoundState(costs, max_nodes)
        corrected = costs.with_target_seconds(self._correction.corrected(costs.target_seconds))
        return RoundState(corrected, max_nodes, stored_target_seconds=costs.target_seconds)

    def _forecast_drafters(self, batch: Batch, merges_lookup: bool) -> dict[int, Forecast]:
        """Returns the forecast of each drafter that is worth running, by its index."""
        costs = self._round.costs
        budget_seconds = self._speed.time_budget * costs.plain_step_seconds

        forecasts = {}
        for drafter in self.drafters:
            # With a budget of zero or less no drafter qualifies, which is how the policy backs off.
            largest = self._largest_shape(drafter, batch, merges_lookup)
            catch_up_seconds = self._catch_up_seconds(drafter, batch)
            if not largest.depth or catch_up_seconds >= budget_seconds:
                continue

            if self.target.reads_are_free:
                # A batch gains little on a CPU, so a drafter that has fallen behind must pay for catching up at once.
                min_gain = _MIN_BATCH_GAIN + catch_up_seconds * costs.tokens_per_second
                # A single draft is cut to what its own confidences justify, which can pay even if no fixed shape does.
                if batch.size == 1 or self._forecast(drafter, batch, largest).net_gain > min_gain:
                    forecasts[drafter.index] = Forecast(largest, expected_tokens=[], net_gain=0.0)
            elif (forecast := self._forecast(drafter, batch, largest)).net_gain > 0:
                forecasts[drafter.index] = forecast
        return forecasts

    def _forecast(self, drafter: DrafterRunner, batch: Batch, largest: DraftShape) -> Forecast:
        forecaster = self._acceptance.forecaster(drafter.index, batch.sampling.is_greedy)
        max_nodes = self._round.max_nodes
        within_budget = DraftShape(min(largest.depth, max_nodes), min(largest.num_nodes, max_nodes))
        return forecaster.forecast(self._round.costs, self._cost_model.drafters[drafter.index], within_budget)

    def _largest_shape(self, drafter: DrafterRunner, batch: Batch, merges_lookup: bool) -> DraftShape:
        """Prefers a chain where it can be sampled and verified with the min(1, p/q) test, and otherwise a tree."""
        proposer = drafter.proposer
        samples_chain = proposer.can_sample_chains and not batch.sampling.is_greedy and not merges_lookup
        drafts_trees = proposer.drafts_trees or self._can_build_on_host(proposer, batch)
        # With a recurrent drafter among them, the drafters' caches have room only for chains.
        is_tree = drafts_trees and self._verifies_trees and self.largest_shape.is_tree and not samples_chain

        # Cap the depth, so that one overconfident draft cannot lose much more than the time budget.
        costs = self._round.costs
        level_seconds = self._cost_model.drafters[drafter.index].level_seconds(batch.size)
        level_seconds += costs.mean_seconds_per_early_node
        affordable = max(1, int(self._speed.time_budget * costs.plain_step_seconds / max(level_seconds, 1e-9)))

        room = max(drafter.max_depth(sequence) for sequence in batch.sequences)
        depth = min(affordable, room, self._round.max_nodes)
        if batch.is_captured:
            depth = max(size for size in [0, *SIZES] if size <= depth)
        return (LARGEST_TREE if is_tree else LONGEST_CHAIN).at_most(min(depth, proposer.max_depth))

    def _can_build_on_host(self, proposer: Proposer, batch: Batch) -> bool:
        return self.target.reads_are_free and batch.size == 1 and proposer.grows_trees

    def _catch_up_seconds(self, drafter: DrafterRunner, batch: Batch) -> float:
        """Returns the drafter's time to read the tokens that were generated in rounds without it."""
        num_tokens = self._savings.num_tokens_behind(batch, drafter.index)
        return num_tokens * self._cost_model.drafters[drafter.index].catch_up_seconds

    def _plan_without_drafters(self, batch: Batch) -> DraftPlan:
        """Plans a round that verifies lookup's likeliest nodes, or none."""
        if self._lookup is None:
            return DraftPlan()

        num_nodes = self._best_count(self._lookup.expected_tokens, batch)
        if not num_nodes:
            return DraftPlan()
        return DraftPlan(_shape_for_nodes(num_nodes), lookup=self._lookup.to_draft(batch, num_nodes))

    def _plan_with_drafters(self, batch: Batch, forecasts: dict[int, Forecast], merges_lookup: bool) -> DraftPlan:
        """Chooses each sequence's drafter. A drafter that any sequence has chosen runs on the whole batch."""
        state = self._round
        state.choices = [self._savings.most_promising(sequence, forecasts) for sequence in batch.sequences]

        calls = []
        for index in sorted(set(state.choices)):
            drafter = self.drafters[index]
            shape = forecasts[index].shape
            state.keys[index] = CalibrationKey(index, batch.sampling.is_greedy, merges_lookup)
            # An expansion policy adds the time of its further levels as it drafts them.
            planned = shape.at_most(1) if self.target.reads_are_free else shape
            state.draft_seconds[index] = self._cost_model.drafters[index].seconds(planned, batch.size)
            state.draft_seconds[index] += self._catch_up_seconds(drafter, batch)
            calls.append(drafter.prepare(batch, shape, is_chosen=[choice == index for choice in state.choices]))

        widest = max((forecasts[index] for index in state.keys), key=lambda forecast: forecast.shape.num_nodes)
        num_nodes = state.max_nodes if self.target.reads_are_free else widest.shape.num_nodes
        shape = DraftShape(max(call.shape.depth for call in calls), num_nodes)

        if calls[0].shape.is_tree and self._can_build_on_host(calls[0].runner.proposer, batch):
            state.tree_builder = self._make_tree_builder(batch.sequences[0], calls[0], merges_lookup)
            return DraftPlan(_shape_for_nodes(num_nodes) if merges_lookup else shape, tuple(calls))

        lookup = None
        if merges_lookup and self._lookup:
            if not self.target.reads_are_free:
                expected_tokens = sorted([*widest.expected_tokens, *self._lookup.expected_tokens], reverse=True)
                num_nodes = max(num_nodes, self._best_count(expected_tokens, batch))
            lookup = self._lookup.to_draft(batch, num_nodes)
            shape = _shape_for_nodes(num_nodes)

        weights = {index: self._acceptance.weights(key) for index, key in state.keys.items()}
        rows = state.choices + state.choices[:1] * len(batch.padding_slots)
        calibration = to_device([weights[index] for index in rows], batch.device, torch.float32)
        return DraftPlan(shape, tuple(calls), lookup, calibration)

    def _make_tree_builder(self, sequence: Sequence, call: DrafterCall, merges_lookup: bool) -> HostTreeBuilder:
        index = call.runner.index
        return HostTreeBuilder(
            start=self._lookup.tree(0) if merges_lookup and self._lookup else [Node(sequence.token_ids[-1])],
            limit=DraftShape(call.shape.depth, self._round.max_nodes),
            costs=self._round.costs,
            draft_cost=self._cost_model.drafters[index],
            acceptance=self._acceptance,
            key=self._round.keys[index],
            overrules_lookup=call.runner.proposer.copies_from_text,
        )

    def _best_count(self, expected_tokens: list[float], batch: Batch) -> int:
        counts = _CAPTURED_LOOKUP_SIZES if batch.is_captured else range(1, len(expected_tokens) + 1)
        allowed = [count for count in counts if count <= self._round.max_nodes]
        return count_with_best_net_gain(expected_tokens, self._round.costs, allowed)

    def draft(self, inputs: RoundInputs, plan: DraftPlan) -> tuple[Draft, Any]:
        # Step 4.
        step = DraftStep(self._round, self._acceptance, self._cost_model, self.target.reads_are_free)
        return step.run(inputs, plan)

    def record_target_pass(self, num_nodes: int, seconds: float) -> None:
        if self._correction and (stored_seconds := self._round.stored_target_seconds):
            self._correction.record(num_nodes, seconds, stored_seconds[num_nodes])

    def record_results(self, batch: Batch, plan: DraftPlan, results: list[VerifyResult], feedback: Any) -> None:
        # Step 5.
        state = self._round
        learning_rows = rows_to_learn_from(len(results), self._speed.num_rounds)
        if self._lookup:
            self._lookup.record_results(results, learning_rows, self._acceptance)

        num_nodes = plan.shape.num_nodes if feedback is None else feedback.num_verified
        target_seconds = state.costs.target_seconds[num_nodes]

        steps_saved = None
        if feedback is not None:
            for row in learning_rows:
                key = state.keys[state.choices[row]]
                self._acceptance.record_outcome(feedback.tree_with_outcomes(row), key, results[row].tokens)
            steps_saved = self._savings.record_round(state, batch, results, feedback)
        else:
            self._savings.record_skipped_round(batch, results)

        self._speed.record_round(
            tokens_per_sequence=sum(len(result.tokens) for result in results) / len(results),
            plain_steps=(target_seconds + sum(state.draft_seconds.values())) / state.costs.plain_step_seconds,
            steps_saved=steps_saved,
        )


def _shape_for_nodes(num_nodes: int) -> DraftShape:
    """Returns the limit on a draft of this many nodes, in which lookup may go as deep as it likes."""
    return DraftShape(min(AUTO.depth, num_nodes), num_nodes)
