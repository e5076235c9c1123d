"""Estimates the seconds of each stage of a run, from its sizes and the unit costs."""

import math
from dataclasses import dataclass, replace

from specalign.data.splits import num_held_out
from specalign.decoding.shapes import DraftShape
from specalign.engines.registry import OWN_DECODER
from specalign.planning.planned_run import PlannedDrafter, PlannedRun
from specalign.planning.rates import DrafterRates, Rates

_SAMPLED_ANSWER_TOKENS = 64  # of each of the audit's sampled answers
_WARM_UP_TOKENS = 8
_LOADS_IN_VLLM = 3  # the levels of concurrency at which each server is measured, at most


@dataclass(frozen=True)
class TimeEstimate:
    """Prices a run whose corpus has the share `stored_share` of its hidden states on disk."""

    run: PlannedRun
    rates: Rates
    stored_share: float

    def by_stage(self) -> dict[str, float]:
        """Returns the seconds of generate, of each drafter by its name, of evaluate and of export."""
        seconds = {"generate": self.rates.load + self.run.corpus.num_examples * self.rates.per_answer}
        seconds |= {drafter.name: self.training(drafter) for drafter in self.run.drafters}

        # Drafters that train together share the target's passes, so the one that trains longest pays for them.
        if self.run.drafters:
            longest = max(self.run.drafters, key=lambda drafter: self.run.schedule(drafter).num_epochs)
            seconds[longest.name] += (1 - self.stored_share) * self.recomputing()
        return seconds | {"evaluate": self.evaluation(), "export": self.export()}

    @property
    def tokens_per_example(self) -> float:
        return min(self.run.corpus.mean_prompt_length + self.rates.answer_length, self.run.config.train.max_length)

    def epoch(self, drafter: PlannedDrafter) -> float:
        """Returns the seconds of one pass over the training examples, with their hidden states at hand."""
        num_tokens = self.run.schedule(drafter).num_rows * self.tokens_per_example
        return num_tokens * self.rates.drafters[drafter.method].per_trained_token

    def training_overhead(self, drafter: PlannedDrafter) -> float:
        """Returns the seconds of a training beside its steps."""
        rates = self.rates.drafters[drafter.method]
        schedule = self.run.schedule(drafter)
        num_saves = math.ceil(schedule.num_steps / schedule.save_every)
        curve_steps = [step for step in schedule.curve_steps(self._num_held_out) if not schedule.saves_at(step)]

        validation = self._num_held_out * self.tokens_per_example * rates.per_validated_token
        return rates.setup + num_saves * rates.save + (num_saves + len(curve_steps)) * validation

    def training(self, drafter: PlannedDrafter) -> float:
        return self.training_overhead(drafter) + self.run.schedule(drafter).num_epochs * self.epoch(drafter)

    def recomputing_epoch(self) -> float:
        """Returns the seconds of the target's passes over the training examples."""
        num_examples = self.run.config.train.data_fraction * self.run.corpus.num_train_examples
        return num_examples * self.tokens_per_example * self.rates.per_recomputed_token

    def recomputing(self) -> float:
        """Returns the seconds that training would spend on hidden states if none were stored."""
        return self.num_epochs * self.recomputing_epoch()

    @property
    def num_epochs(self) -> float:
        """Of the drafter that trains longest."""
        return max((self.run.schedule(drafter).num_epochs for drafter in self.run.drafters), default=0)

    def export(self) -> float:
        return sum(self.rates.drafters[drafter.method].export for drafter in self.run.drafters)

    def break_even_length(self, drafter: PlannedDrafter) -> float:
        """Returns the accepted length at which a chain of `eval.chain_length` is as fast as plain decoding."""
        chain = DraftShape.chain(self.run.config.eval.chain_length)
        return self.rates.drafters[drafter.method].rounds[str(chain)] / self.rates.plain_step

    def evaluation(self) -> float:
        """Counts the answers that each decoder writes, the loading of its drafter, and the audit."""
        config = self.run.config
        settings = config.eval
        num_available = math.inf if settings.path else self._num_held_out
        num_prompts = min(settings.max_rows or num_available, num_available)
        num_prompts = self._num_held_out if math.isinf(num_prompts) else num_prompts
        num_selection = min(settings.selection_rows, self._num_held_out) if settings.timed else 0

        chosen, only_reported = self._step_seconds()
        seconds = (num_prompts + num_selection) * self._answers(chosen) + num_prompts * self._answers(only_reported)
        if config.evaluates_in_vllm:
            under_load = _LOADS_IN_VLLM * num_prompts * self._answers(chosen) / 4
            return seconds + under_load + (len(chosen) + 1) * self.rates.load + self._audit(num_prompts)

        warm_ups = (2 * len(chosen) + len(only_reported)) * (
            self.rates.prefill + _WARM_UP_TOKENS * self.rates.plain_step
        )
        loading = sum(
            (self.run.num_checkpoints(drafter) + 1) * self.rates.drafters[drafter.method].load
            for drafter in self.run.drafters
        )
        return seconds / self.rates.num_ranks + warm_ups + loading + self.rates.load + self._audit(num_prompts)

    @property
    def _num_held_out(self) -> int:
        data = self.run.config.data
        return num_held_out(self.run.corpus.num_examples, data.held_out_fraction, data.max_held_out)

    def _step_seconds(self) -> tuple[list[float], list[float]]:
        """Returns the seconds a token of each decoder: those that may be recommended, and then the others."""
        config = self.run.config
        shapes = config.evaluation_shapes
        if config.serve != OWN_DECODER or config.evaluates_in_vllm:
            shapes = [shape for shape in shapes if not shape.is_tree]
        chains = [shape for shape in shapes if not shape.is_tree]

        chosen = [self.rates.plain_step]
        only_reported: list[float] = []
        if not config.evaluates_in_vllm:
            lookup = chosen if config.serve == OWN_DECODER else only_reported
            lookup += [self.rates.plain_step] * len({replace(shape, adds_lookup=False) for shape in chains})

        for drafter in self.run.drafters:
            rates = self.rates.drafters[drafter.method]
            is_draft_model = config.method(drafter.method).needs_draft_model
            chosen += [self._per_token(rates, shape) for shape in (chains if is_draft_model else shapes)]
            if config.evaluates_in_vllm:
                continue
            if is_draft_model:
                chosen += [self._per_token(rates, shape) for shape in chains]  # untrained
            if not config.eval.replay:
                only_reported += [self._per_token(rates, shapes[0])] * (self.run.num_checkpoints(drafter) - 1)
        return chosen, only_reported

    def _per_token(self, rates: DrafterRates, shape: DraftShape) -> float:
        if shape.has_constant_size:
            return rates.rounds[str(shape)] / min(rates.accepted_length, shape.depth + 1)
        return min(self.rates.plain_step, min(rates.rounds.values()) / rates.accepted_length)

    def _answers(self, step_seconds: list[float]) -> float:
        """Returns the seconds in which each of these decoders answers one prompt."""
        num_tokens = min(self.run.config.eval.max_new_tokens, self._natural_length)
        return sum(self.rates.prefill + (num_tokens - 1) * seconds for seconds in step_seconds)

    @property
    def _natural_length(self) -> float:
        """Answers that mostly reach the corpus's length limit are taken to reach a higher one too."""
        is_cut_off = self.rates.answer_length > 0.8 * self.run.config.generate.max_new_tokens
        return math.inf if is_cut_off else self.rates.answer_length

    def _audit(self, num_prompts: float) -> float:
        settings = self.run.config.eval
        num_greedy = min(settings.audit_prompts, num_prompts)
        num_sampled = math.ceil(settings.audit_tokens / _SAMPLED_ANSWER_TOKENS)

        greedy = num_greedy * self._answers([self.rates.plain_step])
        sampled = num_sampled * self.rates.prefill + settings.audit_tokens * self.rates.plain_step
        return greedy + sampled + (num_greedy + num_sampled) * self.rates.per_audited_answer
