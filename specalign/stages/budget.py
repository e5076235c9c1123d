"""budget=TIME: chooses the data, the method, its recipe and its steps, so that the command ends in time.

1. A first instalment of the corpus shows what an answer costs, and so how large the corpus will be.
2. That size sets the recipes. Each method then trains briefly, and the time goes to one of them.
3. The corpus grows to the size from which training learns most, and training gets the time that is left.
4. The evaluation takes as many prompts as there is still time for.
"""

import copy
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from specalign.config.command import Command
from specalign.data.splits import num_held_out
from specalign.drafters.common.scaling import MEDIUM_CORPUS
from specalign.drafters.registry import get_method
from specalign.evaluation.scaling_law import extrapolate
from specalign.planning import allocation
from specalign.planning.allocation import SizeCosts
from specalign.planning.disk import cache_limit, hidden_state_bytes
from specalign.planning.generation import CPU_BATCH_SIZE
from specalign.planning.hardware import local_hardware
from specalign.planning.planned_run import CorpusSize, PlannedDrafter, PlannedRun
from specalign.planning.rates import Rates
from specalign.planning.roofline import DeviceSpeed, estimate_rates
from specalign.planning.seconds import TimeEstimate
from specalign.stages.budget_choices import Choices
from specalign.stages.budget_corpus import CorpusGrowth
from specalign.stages.building import build
from specalign.stages.trials import DrafterTrial, Trials, corpus_size_of
from specalign.training.checkpoints import find_checkpoints
from specalign.utils.durations import format_duration
from specalign.utils.errors import require
from specalign.utils.paths import free_bytes
from specalign.workspace.drafter_selection import choose_drafters_to_train
from specalign.workspace.planning import planned_run
from specalign.workspace.run import Run

log = logging.getLogger(__name__)

# Shares of the budget.
_PLANNED_SHARE = 0.94  # the rest absorbs errors in the estimates
_EVALUATION_DEADLINE = 0.97
_GENERATION_SHARE = 0.5  # a first guess, for the length of the answers and for the recipes
_FIRST_INSTALMENT_SHARE = 0.05
_TRIAL_SHARE = 0.01  # for the training of each method
_EVALUATION_SHARE = 0.1

_MIN_COMPARED_SECONDS = 8  # shorter trials do not tell methods apart
_MAX_TRIAL_SECONDS = 300
_MIN_EPOCHS = 0.1
_MIN_EVALUATED_ROWS = 4
_MAX_EVALUATED_ROWS = 64
_MANY_ROWS = 1_000_000  # a corpus whose held-out splits have their largest size
_INSTALMENT_SHARES = (0.4, 0.9, 1.0)  # of the rows that are missing at the time
_MIN_GROWTH = 0.05  # of the corpus in one instalment, each of which reads all the prompts again
_SMALL_BUDGET_SECONDS = 900
_TYPICAL_PROMPT_LENGTH = 64


class Budget:
    """Runs one command within its budget. Every rank must construct it, and call `spend`."""

    def __init__(self, run: Run, command: Command) -> None:
        self._run = run
        self._config = run.config
        self._preset = command.preset
        self._choices = Choices(run, command)
        self._state = self._choices.state
        self._hardware = local_hardware(run.config, run.source, run.process_group)
        # Every rank must choose alike, so only rank 0 looks at the disk and the clock.
        self._free_bytes = run.process_group.on_main(lambda: free_bytes(run.corpus_folder))

    def spend(self) -> list[str]:
        """Returns what `build` does."""
        if self._state.phase == "generate":
            with _without_repeated_messages():
                self._prepare_training()
        names = build(self._run, self._preset, before_evaluation=self._size_evaluation)
        if self._state.phase != "finished":
            self._choices.store("finished")
        return names

    def _prepare_training(self) -> None:
        run = self._run
        choices = self._choices
        device = run.placement.device
        speed = run.process_group.on_main(lambda: DeviceSpeed.of_device(device, self._hardware.dtype))
        if not choices.is_resumed:
            self._choose_first_settings(speed)

        guessed_seconds = self._guess_rates(speed).per_answer
        growth = CorpusGrowth(run, self._preset, choices, guessed_seconds)
        if choices.is_resumed:
            growth.generate(is_timed=False)
        elif not run.corpus:
            choices.choose(growth.held_out_settings(), "the given prompts are few")
        if not growth.is_timed:
            count = max(CPU_BATCH_SIZE, round(_FIRST_INSTALMENT_SHARE * self._state.seconds / guessed_seconds))
            log.info("budget: timing the first answers, up to %s.", f"{count:,}")
            growth.add(count)

        seconds = _GENERATION_SHARE * choices.seconds_until(1.0)
        expected_rows = growth.num_rows + sum(growth.num_addable(seconds))
        self._choose_recipes(expected_rows)
        with run.stopwatch.timing("trials"):
            rates = self._run_trials(speed, growth.seconds_per_row, expected_rows)
        self._reserve_evaluation(rates)
        self._grow_corpus(rates, growth)
        self._choose_epochs(rates, growth.num_rows)
        choices.store("train")

    # Before any answer.

    def _guess_rates(self, speed: DeviceSpeed) -> Rates:
        size = CorpusSize(
            num_examples=10_000,
            num_train_examples=10_000,
            mean_prompt_length=_TYPICAL_PROMPT_LENGTH,
            answer_length=min(self._config.generate.max_new_tokens, self._run.context_length // 2),
        )
        return estimate_rates(planned_run(self._run, size, methods_by_name={}), self._hardware, speed)

    def _choose_first_settings(self, speed: DeviceSpeed) -> None:
        run = self._run
        rates = self._guess_rates(speed)
        num_tokens = _GENERATION_SHARE * self._state.seconds * rates.answer_length / rates.per_answer

        values: dict[str, Any] = {}
        if run.process_group.size > 1:
            values["train.strategy"] = "zero2"
        if not run.corpus:
            values["generate.max_new_tokens"] = allocation.answer_length_for(num_tokens)
            values["data.max_held_out"] = 32 if num_tokens < MEDIUM_CORPUS else 256
        if self._config.corpus.feature_cache_gb:
            values["corpus.feature_cache_gb"] = round(self._free_bytes / 2e9, 1)
        self._choices.choose(values | self._continued_settings(), f"for {format_duration(self._state.seconds)}")

    def _continued_settings(self) -> dict[str, Any]:
        """Returns the method and the settings of the drafter that an earlier command has trained, if there is one."""
        run = self._run
        drafters = run.process_group.on_main(lambda: find_checkpoints(run.checkpoints_folder))
        own = [drafters[name][-1] for name, method in choose_drafters_to_train(run).items() if name in drafters]
        if not own:
            return {}

        self._state.continued_methods = [stored.method for stored in own]
        settings: dict[str, Any] = {"methods": self._state.continued_methods}
        for stored in own:
            recipe = stored.manifest.recipe
            # A recipe has the weights of a model that a setting names, and not its path.
            named_models = get_method(stored.method).other_models(self._config.method(stored.method), run.source)
            keys = vars(self._config.method(stored.method)).keys() - named_models.keys()
            settings |= {key: recipe[key] for name in sorted(keys) if (key := f"{stored.method}.{name}") in recipe}
        return settings

    # Choosing the method.

    def _choose_recipes(self, expected_rows: int) -> None:
        run = self._run
        assert run.corpus is not None
        num_tokens = expected_rows * run.corpus.manifest.num_answer_tokens / run.corpus.manifest.num_rows

        values = allocation.training_settings_for(num_tokens, self._config.train.batch_size, run.process_group.size)
        for method in choose_drafters_to_train(run).values():
            if method not in self._state.continued_methods:
                grown = get_method(method).settings_for_data(self._config.method(method), run.source, num_tokens)
                values |= {f"{method}.{key}": value for key, value in grown.items()}

        is_short = self._state.seconds < _SMALL_BUDGET_SECONDS
        if run.placement.device.type == "cpu":
            values["eval.shapes"] = ["auto+lookup"]  # which drafts trees too, where they pay
        values["eval.max_new_tokens"] = min(48 if is_short else 128, self._config.generate.max_new_tokens)
        if is_short:
            values |= {"eval.audit_prompts": 4, "eval.audit_tokens": 256, "eval.selection_rows": 6}

        source = "" if num_tokens < MEDIUM_CORPUS else ", with sizes that follow the papers and not runs of specalign"
        self._choices.choose(values, f"for about {num_tokens:,.0f} answer tokens{source}")

    def _run_trials(self, speed: DeviceSpeed, per_answer: float, expected_rows: int) -> Rates:
        """Times the target and the methods, and keeps one method unless the user has named them."""
        run = self._run
        assert run.corpus is not None
        planned = planned_run(run, corpus_size_of(run.corpus), choose_drafters_to_train(run))
        require(planned.drafters, "A budget needs a method to train, and methods is empty.")

        seconds = min(_TRIAL_SHARE * self._state.seconds, _MAX_TRIAL_SECONDS)
        is_method_open = self._choices.is_open("methods") and len(planned.drafters) > 1
        drafters = sorted(planned.drafters, key=lambda drafter: get_method(drafter.method).budget_rank)
        if is_method_open and run.start:
            drafters = [drafter for drafter in drafters if run.start_of(drafter.method)]
        elif is_method_open and seconds < _MIN_COMPARED_SECONDS:
            log.info("budget: it is too short to compare methods, so only %s is tried.", drafters[0].method)
            drafters = drafters[:1]

        folder = run.folder / ".trials"
        trials = Trials(run, planned, estimate_rates(planned, self._hardware, speed), folder)
        rates = trials.time_target(per_answer)
        by_method = {
            drafter.method: trials.time_drafter(drafter, rates.drafters[drafter.method], seconds)
            for drafter in drafters
        }
        rates = replace(rates, drafters={method: trial.rates for method, trial in by_method.items()})

        if is_method_open:
            estimate = TimeEstimate(planned, rates, stored_share=1)
            speedups = {
                drafter.method: self._speedup(estimate, drafter, by_method[drafter.method], expected_rows)
                for drafter in drafters
            }
            winner = allocation.choose_method(speedups)
            by_method = {winner: by_method[winner]}
            self._choices.choose({"methods": [winner]}, "the time goes to one method")

        for trial in by_method.values():
            trials.prepare_adaptive_policy(trial)
        run.process_group.barrier()
        run.process_group.on_main(lambda: shutil.rmtree(folder))
        return rates

    def _speedup(
        self, estimate: TimeEstimate, drafter: PlannedDrafter, trial: DrafterTrial, expected_rows: int
    ) -> float:
        """Estimates a chain's speedup after the whole training. A drafter that starts trained gains little more."""
        length = trial.rates.accepted_length
        method = get_method(drafter.method)
        if not (method.starts_trained or self._config.method(drafter.method).needs_draft_model):
            # A method with cheap steps runs out of data, so its training is counted in rows and not in seconds.
            trial_rows = estimate.run.schedule(drafter).num_rows
            trial_epochs = trial.checkpoint.step * self._config.train.rows_per_step / trial_rows

            final = self._estimate(estimate.run, estimate.rates, expected_rows)
            schedule = final.run.schedule(drafter)
            epochs = schedule.num_epochs
            if self._choices.is_open(f"{drafter.method}.epochs"):
                seconds = (1 - _GENERATION_SHARE) * self._choices.seconds_until(_PLANNED_SHARE)
                epochs = min(allocation.MAX_EPOCHS, seconds / final.epoch(drafter))

            growth = allocation.fresh_rows(schedule.num_rows, epochs) / allocation.fresh_rows(trial_rows, trial_epochs)
            length = extrapolate(length, self._config.eval.chain_length, method.data_exponent, max(1, growth))

        speedup = length / estimate.break_even_length(drafter)
        log.info(
            "budget: %s reached an accepted length of %.2f in %d steps; its final speedup is estimated at %.2f.",
            drafter.method,
            trial.rates.accepted_length,
            trial.checkpoint.step,
            speedup,
        )
        return speedup

    # Dividing the time.

    def _plan(self) -> PlannedRun:
        run = self._run
        assert run.corpus is not None
        return planned_run(run, corpus_size_of(run.corpus), choose_drafters_to_train(run))

    def _estimate(self, planned: PlannedRun, rates: Rates, num_rows: int) -> TimeEstimate:
        """Prices the run for a corpus of `num_rows`."""
        data = self._config.data
        size = planned.corpus
        if num_rows != size.num_examples:
            num_train = max(1, num_rows - 2 * num_held_out(num_rows, data.held_out_fraction, data.max_held_out))
            planned = replace(planned, corpus=replace(size, num_examples=num_rows, num_train_examples=num_train))

        stored_share = min(
            1, cache_limit(self._config, self._free_bytes) / hidden_state_bytes(planned, self._hardware.dtype)
        )
        is_never_stored = data.answers == "keep" or self._config.generate.server.url
        return TimeEstimate(planned, rates, stored_share=0 if is_never_stored else stored_share)

    def _reserve_evaluation(self, rates: Rates) -> None:
        """Prices the evaluation and the export, as a part that grows with the prompts and a part that does not."""
        if not self._config.stage_spec.makes_report:
            self._state.seconds_per_evaluated_row = 0.0
            self._state.closing_seconds = 0.0
            return

        planned = self._plan()

        def seconds_with(num_prompts: int) -> float:
            config = copy.deepcopy(self._config)
            config.eval.max_rows = num_prompts
            estimate = self._estimate(replace(planned, config=config), rates, num_rows=_MANY_ROWS)
            return estimate.evaluation() + estimate.export()

        fewest = max(_MIN_EVALUATED_ROWS, self._config.eval.audit_prompts)
        per_row = seconds_with(fewest + 1) - seconds_with(fewest)
        self._state.seconds_per_evaluated_row = per_row
        self._state.closing_seconds = seconds_with(fewest) - fewest * per_row

    def _evaluated_rows(self, seconds: float) -> int:
        """Returns how many prompts can be evaluated, if evaluation and export have this long."""
        most = self._config.eval.max_rows or self._config.data.max_held_out
        per_row = self._state.seconds_per_evaluated_row
        if not per_row or not self._choices.is_open("eval.max_rows"):
            return most
        affordable = int((seconds - (self._state.closing_seconds or 0)) / per_row)
        return max(_MIN_EVALUATED_ROWS, min(_MAX_EVALUATED_ROWS, affordable))

    def _costs(self, planned: PlannedRun, rates: Rates, num_rows: int, generating: float) -> SizeCosts:
        estimate = self._estimate(planned, rates, num_rows)
        closing = self._state.closing_seconds or 0
        num_evaluated = self._evaluated_rows(closing + _EVALUATION_SHARE * self._state.seconds)
        fixed = generating + closing + num_evaluated * (self._state.seconds_per_evaluated_row or 0)

        recomputing = (1 - estimate.stored_share) * estimate.recomputing_epoch() / len(planned.drafters)
        epochs = []
        for drafter in planned.drafters:
            fixed += estimate.training_overhead(drafter)
            epoch = estimate.epoch(drafter) + recomputing
            if self._choices.is_open(f"{drafter.method}.epochs"):
                epochs.append(epoch)
            else:
                fixed += estimate.run.schedule(drafter).num_epochs * epoch
        return SizeCosts(fixed, epochs)

    def _grow_corpus(self, rates: Rates, growth: CorpusGrowth) -> None:
        """Adds the missing rows in instalments, so that each makes up for the errors of the one before."""
        for share in _INSTALMENT_SHARES:
            count = round(share * self._missing_rows(rates, growth))
            if count < max(CPU_BATCH_SIZE / 2, _MIN_GROWTH * growth.num_rows):
                continue
            log.info("budget: %s are left; adding %s rows to the corpus.", self._choices.left, f"{count:,}")
            growth.add(count)

    def _missing_rows(self, rates: Rates, growth: CorpusGrowth) -> int:
        planned = self._plan()
        rates = replace(rates, answer_length=planned.corpus.answer_length)
        seconds = self._choices.seconds_until(_PLANNED_SHARE)
        num_rows = growth.num_rows
        num_given, num_synthetic = growth.num_addable(seconds)

        def costs(total: int) -> SizeCosts:
            num_written = max(0, total - num_rows - num_given)
            generating = growth.seconds_for(total - num_rows - num_written, num_written)
            return self._costs(planned, rates, total, generating)

        return allocation.best_num_rows(seconds, num_rows, num_rows + num_given + num_synthetic, costs) - num_rows

    def _choose_epochs(self, rates: Rates, num_rows: int) -> None:
        planned = self._plan()
        rates = replace(rates, answer_length=planned.corpus.answer_length)
        seconds = self._choices.seconds_until(_PLANNED_SHARE)
        costs = self._costs(planned, rates, num_rows, generating=0)

        epochs = [max(_MIN_EPOCHS, round(count, 2)) for count in costs.affordable_epochs(seconds)]
        keys = [key for drafter in planned.drafters if self._choices.is_open(key := f"{drafter.method}.epochs")]
        self._choices.choose(
            dict(zip(keys, epochs, strict=True)), f"{self._choices.left} are left for {num_rows:,} rows"
        )

        needed = costs.fixed + sum(count * epoch for count, epoch in zip(epochs, costs.epochs, strict=True))
        left = self._choices.seconds_until(1.0)
        if needed > left:
            log.warning(
                "The command will overrun its budget by about %s: your settings, or the least work that gives a "
                "measured drafter, take longer.",
                format_duration(needed - left),
            )
        elif needed < seconds - _EVALUATION_SHARE * self._state.seconds:
            log.info("budget: the command will end early, since neither the corpus nor the training can grow further.")

    def _size_evaluation(self) -> None:
        if self._state.phase == "train":
            num_rows = self._evaluated_rows(self._choices.seconds_until(_EVALUATION_DEADLINE))
            self._choices.choose({"eval.max_rows": num_rows}, f"{self._choices.left} are left to evaluate and export")
            self._choices.store("evaluate")


@contextmanager
def _without_repeated_messages() -> Iterator[None]:
    """Shows each message once. Every instalment runs the command's checks again, and they say the same."""
    shown: set[tuple[str, str]] = set()

    def is_new(record: logging.LogRecord) -> bool:
        count = len(shown)
        shown.add((record.name, record.getMessage()))
        return len(shown) > count

    handlers = logging.getLogger("specalign").handlers[:1]
    for handler in handlers:
        handler.addFilter(is_new)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_new)
