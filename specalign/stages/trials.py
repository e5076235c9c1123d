"""Times short trials of a run's real work, for `stage=plan` and for a budget.

Every rank takes part, and all of them get the times of rank 0.
"""

import logging
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from specalign.data.batches import make_batch
from specalign.data.corpus import Corpus
from specalign.data.splits import TRAIN
from specalign.data.table import ExampleTable
from specalign.decoding.loop import Decoder
from specalign.decoding.proposer import Proposer
from specalign.decoding.request import Request, RequestOutput
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import NO_DRAFT, DraftShape
from specalign.drafters.formats.manifest import CheckpointManifest
from specalign.drafters.registry import get_method
from specalign.drafters.stored import StoredDrafter
from specalign.export.folder import export_checkpoint
from specalign.generation.sampling_prompts import complete
from specalign.planning.planned_run import CorpusSize, PlannedDrafter, PlannedRun
from specalign.planning.rates import DrafterRates, Rates
from specalign.planning.roofline import fixed_shapes
from specalign.training.checkpoints import save_checkpoint
from specalign.training.loop import Trainer
from specalign.training.schedule import Schedule
from specalign.utils.machine import describe_hardware
from specalign.utils.memory import release_memory, reuse_freed_memory
from specalign.utils.stopwatch import Stopwatch
from specalign.workspace.run import Run
from specalign.workspace.trainer_setup import build_trainer
from specalign.workspace.training_inputs import TrainingInputs

log = logging.getLogger(__name__)

_WARM_UP_STEPS = 2  # these compile and allocate, and are not timed as steps
_MIN_TIMED_STEPS = 4
_MAX_EPOCHS = 4  # of the trial's few examples
_LEARNING_RATE_WARM_UP_STEPS = 5
_NUM_DECODED_PROMPTS = 3
_NUM_DECODED_TOKENS = 16
_SAMPLED_ANSWER_TOKENS = 64
# The unmodified target takes about this many times as long over an answer as the run's own does.
_AUDIT_FACTOR = 2


def corpus_size_of(corpus: Corpus) -> CorpusSize:
    """Describes a corpus on disk, with the mean length of its answers."""
    examples = corpus.examples(TRAIN)
    answer_lengths = examples.num_labels()
    prompt_lengths = examples.lengths() - answer_lengths
    return CorpusSize(
        num_examples=corpus.manifest.num_rows,
        num_train_examples=len(examples),
        mean_prompt_length=float(prompt_lengths.mean()),
        max_prompt_length=int(prompt_lengths.max()),
        answer_length=round(float(answer_lengths.mean())),
    )


def time_generation(run: Run, generate: Callable[[], object]) -> float:
    """Returns the seconds of a call, without those of loading the target."""
    loading_before = sum(run.load_seconds)
    started = time.perf_counter()
    generate()
    seconds = time.perf_counter() - started - (sum(run.load_seconds) - loading_before)
    return run.process_group.on_main(lambda: seconds)


@dataclass(frozen=True)
class DrafterTrial:
    """Holds a briefly trained drafter, and what it took."""

    rates: DrafterRates
    checkpoint: StoredDrafter


class Trials:
    """Replaces the `estimated` rates with measured ones, on the run's corpus. Checkpoints go to `folder`."""

    def __init__(self, run: Run, planned: PlannedRun, estimated: Rates, folder: Path) -> None:
        self._run = run
        self._planned = planned
        self._estimated = estimated
        self._folder = folder
        self._corpus = Corpus(run.corpus_folder)

        examples = self._corpus.examples(TRAIN)
        spaced = examples[:: max(1, len(examples) // _NUM_DECODED_PROMPTS)][:_NUM_DECODED_PROMPTS]
        self._prompts = [example.prompt_ids for example in spaced]
        # Speeds in specalign's decoder say nothing about vLLM's, and a sharded target is not timed.
        self._decodes_here = not (run.config.target.runs_in_vllm or run.placement.sharded_over)

    def time_target(self, per_answer: float) -> Rates:
        """Returns the rates with the target's measured. `per_answer` comes from generating the corpus."""
        run = self._run
        size = corpus_size_of(self._corpus)
        prefill, plain_step = self._time_plain_decoding()
        per_token = self._time_recomputing()

        hardware = describe_hardware(run.placement.device)["device"]
        # The rounds that are not timed keep their estimated cost in plain steps.
        scale = plain_step / self._estimated.plain_step
        rates = replace(
            self._estimated,
            basis=f"from short trials on {hardware}",
            is_measured=True,
            load=max(run.load_seconds, default=self._estimated.load),
            per_answer=per_answer,
            answer_length=size.answer_length,
            per_recomputed_token=per_token,
            prefill=prefill,
            plain_step=plain_step,
            per_audited_answer=_AUDIT_FACTOR * per_token * (size.mean_prompt_length + _SAMPLED_ANSWER_TOKENS),
            drafters={
                method: replace(rates, rounds={shape: scale * seconds for shape, seconds in rates.rounds.items()})
                for method, rates in self._estimated.drafters.items()
            },
        )
        return run.process_group.on_main(lambda: rates)

    def time_drafter(self, drafter: PlannedDrafter, estimated: DrafterRates, seconds: float) -> DrafterTrial:
        """Trains a drafter for about this long, validates and saves it, and decodes with it."""
        run = self._run
        if run.placement.device.type == "cpu":
            reuse_freed_memory()
        with closing(TrainingInputs(run, drafter.aux_layer_ids)) as inputs:
            trial = self._train(drafter, estimated, inputs, seconds)
        release_memory()

        if self._decodes_here:
            stopwatch = Stopwatch()
            with stopwatch.timing("load"):
                proposer = trial.checkpoint.load(run.target)
            rounds = {str(shape): self._time_round(proposer, shape) for shape in fixed_shapes(self._planned)}
            trial = replace(trial, rates=replace(trial.rates, load=stopwatch.seconds["load"], rounds=rounds))
        return run.process_group.on_main(lambda: trial)

    def prepare_adaptive_policy(self, trial: DrafterTrial) -> None:
        """Has the adaptive policy store its timings now, so that the evaluation takes the same time with or without."""
        adaptive = [shape for shape in self._run.config.evaluation_shapes if shape.is_adaptive]
        if self._decodes_here and adaptive:
            Decoder(self._run.target, trial.checkpoint.load(self._run.target), adaptive[0])

    def time_export(self, trial: DrafterTrial) -> float:
        def export() -> float:
            started = time.perf_counter()
            export_checkpoint(self._run, trial.checkpoint, self._folder / "export" / trial.checkpoint.name)
            return time.perf_counter() - started

        return self._run.process_group.on_main(export)

    def _train(
        self, drafter: PlannedDrafter, estimated: DrafterRates, inputs: TrainingInputs, seconds: float
    ) -> DrafterTrial:
        run = self._run
        method = get_method(drafter.method)
        stopwatch = Stopwatch()
        with stopwatch.timing("setup"):
            trainer = build_trainer(
                run, method, inputs.examples, inputs.head, inputs.hidden_states, warm_start=run.start_of(method.name)
            )

        with closing(trainer.optimiser):
            examples = inputs.examples.usable(trainer.module.max_length)
            steps = self._run_steps(trainer, examples, seconds)
            with trainer.optimiser.gathered_weights():
                validation_examples = inputs.validation_examples.usable(trainer.module.max_length)
                with stopwatch.timing("validate"):
                    validation = trainer.validate(validation_examples, run.config.eval.chain_length)

                manifest = CheckpointManifest(
                    name=drafter.name,
                    method=method.name,
                    step=len(steps),
                    validation=validation,
                    target=run.source.identity(),
                )
                with stopwatch.timing("save"):
                    path = run.process_group.on_main(
                        lambda: save_checkpoint(self._folder, method, trainer.module, manifest)
                    )

        timed = steps[_WARM_UP_STEPS:]
        per_token = sum(step.seconds for step in timed) / sum(step.num_tokens for step in timed)
        warm_up = sum(step.seconds - per_token * step.num_tokens for step in steps[:_WARM_UP_STEPS])
        rates = replace(
            estimated,
            setup=stopwatch.seconds["setup"] + max(0, warm_up),
            per_trained_token=per_token,
            per_validated_token=stopwatch.seconds["validate"] / int(validation_examples.lengths().sum()),
            save=stopwatch.seconds["save"],
            accepted_length=validation.accepted_length,
        )
        return DrafterTrial(rates, StoredDrafter.open(path))

    def _run_steps(self, trainer: Trainer, examples: ExampleTable, seconds: float) -> list["_TimedStep"]:
        run = self._run
        min_steps = _WARM_UP_STEPS + _MIN_TIMED_STEPS
        max_steps = max(min_steps, _MAX_EPOCHS * len(examples) // run.config.train.rows_per_step)
        settings = replace(
            run.config.train, max_steps=max_steps, warmup_fraction=min(0.5, _LEARNING_RATE_WARM_UP_STEPS / max_steps)
        )
        schedule = Schedule(settings, run.config.method(trainer.method.name), len(examples), run.config.seed)
        lengths = examples.lengths()

        steps = []
        started = time.perf_counter()
        for step, _ in trainer.steps(examples, schedule):
            now = time.perf_counter()
            steps.append(_TimedStep(now - started, int(lengths[schedule.rows(step)].sum())))
            started = now

            is_over = step >= min_steps and sum(timed.seconds for timed in steps[_WARM_UP_STEPS:]) >= seconds
            if run.process_group.gather(is_over)[0]:
                break
        return steps

    def _time_plain_decoding(self) -> tuple[float, float]:
        """Returns the seconds of a prefill, and of a step."""
        if self._run.config.target.runs_in_vllm:
            prefill = self._time_request(max_new_tokens=1)[0]
            seconds, num_tokens = self._time_request(max_new_tokens=2 * _NUM_DECODED_TOKENS)
            return prefill, max(seconds - prefill, seconds / 2) / num_tokens
        if not self._decodes_here:
            return self._estimated.prefill, self._estimated.plain_step

        outputs = self._decode(proposer=None, shape=NO_DRAFT)
        mean_length = statistics.mean(map(len, self._prompts))
        prefill = statistics.mean(output.prefill_seconds for output in outputs)
        return prefill * self._planned.corpus.mean_prompt_length / mean_length, _typical_round(outputs)

    def _time_request(self, max_new_tokens: int) -> tuple[float, int]:
        request = Request(self._prompts[0], max_new_tokens, SamplingParams(), self._run.source.stop_ids, seed=0)
        layer_ids = [layer_id for drafter in self._planned.drafters for layer_id in drafter.aux_layer_ids]
        answers: list[list[int]] = []
        seconds = time_generation(self._run, lambda: answers.extend(complete(self._run, [request], layer_ids)))
        return seconds, len(answers[0])

    def _time_round(self, proposer: Proposer, shape: DraftShape) -> float:
        if shape.is_tree and (not proposer.drafts_trees or self._run.target.tree_unsupported_reason):
            shape = DraftShape.chain(shape.depth)
        return _typical_round(self._decode(proposer, shape))

    def _decode(self, proposer: Proposer | None, shape: DraftShape) -> list[RequestOutput]:
        decoder = Decoder(self._run.target, proposer, shape)
        decoder.decode(self._prompts[0], shape.depth + 2, SamplingParams())  # this may capture graphs
        return [decoder.decode(prompt, _NUM_DECODED_TOKENS, SamplingParams()) for prompt in self._prompts]

    def _time_recomputing(self) -> float:
        run = self._run
        layer_ids = [layer_id for drafter in self._planned.drafters for layer_id in drafter.aux_layer_ids]
        with closing(TrainingInputs(run, layer_ids)) as inputs:
            source = inputs.hidden_states.without_store()
            examples = list(inputs.examples[: run.config.train.batch_size])
            make_batch(examples[:1], layer_ids, source)  # this may load the target

            def recompute() -> None:
                float(next(iter(make_batch(examples, layer_ids, source).hidden_states.values())).sum())

            seconds = time_generation(run, recompute)
        return seconds / sum(example.num_inputs for example in examples) / run.process_group.size


@dataclass(frozen=True)
class _TimedStep:
    seconds: float
    num_tokens: int


def _typical_round(outputs: Sequence[RequestOutput]) -> float:
    """Leaves out the rounds at the end of an answer, whose drafts are shorter."""
    rounds = [pair for output in outputs for pair in zip(output.rounds, output.round_seconds, strict=True)]
    deepest = max((stats.offered for stats, _ in rounds), default=0)
    return statistics.median([seconds for stats, seconds in rounds if stats.offered == deepest] or [1e-6])
