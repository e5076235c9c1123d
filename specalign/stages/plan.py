"""stage=plan: estimates the time, memory and disk of a run, and says what to change if it will not fit."""

import copy
import itertools
import logging
import shutil
import uuid
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from specalign.config.gpus import DEFAULT_GPU
from specalign.data.manifest import ReadSummary
from specalign.data.misreadings import show_first_prompt
from specalign.data.prompt_table import PromptTable, to_record_batches
from specalign.data.prompts import encode_prompts, open_read_log, stream_conversations
from specalign.data.splits import MIN_GROUPS
from specalign.data.tokenised_prompts import PromptSummary, TokenisedPrompts
from specalign.generation.additions import first_addition
from specalign.generation.builder import CorpusBuilder
from specalign.generation.synthetic import MAX_PROMPT_TOKENS, SYNTHETIC_COST
from specalign.planning.generation import CPU_BATCH_SIZE, MAX_GPU_BATCH_SIZE
from specalign.planning.hardware import Hardware, choose_hardware
from specalign.planning.plan_file import Plan
from specalign.planning.planned_run import PlannedRun, estimate_corpus_size
from specalign.planning.rates import Rates
from specalign.planning.remedies import advise_on_memory
from specalign.planning.render import render_plan
from specalign.planning.roofline import DeviceSpeed, estimate_rates
from specalign.stages.generate import GenerateStage, answer
from specalign.stages.trials import Trials, time_generation
from specalign.target.placement import stored_dtype
from specalign.target.sizes import weight_bytes
from specalign.utils.errors import UserError, require
from specalign.workspace.drafter_selection import choose_drafters_to_train
from specalign.workspace.planning import output_folders, planned_run
from specalign.workspace.run import Run

log = logging.getLogger(__name__)

_NUM_SAMPLED_PROMPTS = 2000  # only these are tokenised; the rest are just counted
_MAX_DOWNLOAD_BYTES = 4e9  # of a target whose weights are fetched for the trials without being asked
_TRAINING_SECONDS = 4  # of each drafter's trial
_MIN_ACCEPTED_LENGTH = 1.4  # a drafter's trial is too short to show what it will reach


@dataclass(frozen=True)
class _PromptSample:
    prompts: PromptTable | None
    num_prompts: int  # in the whole data set


def make_plan(run: Run) -> None:
    """Prints the plan for generating the corpus and training the drafters, and writes plan.json. All ranks call it."""
    config = run.config
    on_main = run.process_group.on_main
    methods_by_name = choose_drafters_to_train(run)
    sample = on_main(lambda: _sample_prompts(run))

    num_prompts = sample.num_prompts + config.data.num_synthetic_rows
    size = estimate_corpus_size(config, sample.prompts, num_prompts, run.context_length, MAX_PROMPT_TOKENS // 2)
    planned = planned_run(run, size, methods_by_name)
    hardware = choose_hardware(config, run.source, run.process_group)

    if config.plan.names_gpus:
        speed = DeviceSpeed.of_gpu(config.plan.gpu or DEFAULT_GPU)
    else:
        speed = DeviceSpeed.of_device(run.placement.device, hardware.dtype)
    rates = estimate_rates(planned, hardware, speed)

    if reason := on_main(lambda: _reason_not_to_measure(run, planned, hardware)):
        require(not config.plan.measure, f"plan.measure=true cannot time this run: {reason}.")
        log.info("plan: the times are estimates, since %s.", reason)
    else:
        try:
            rates = _measure(run, planned, rates, sample)
        except UserError as error:
            if config.plan.measure:
                raise
            log.warning("plan: the times are estimates, since a trial failed as the run itself may: %s", error)

    # The target first writes those of the prompts that are its own.
    synthetic_share = config.data.num_synthetic_rows / num_prompts
    if sample.prompts or not rates.is_measured:
        rates = replace(rates, per_answer=rates.per_answer * (1 + synthetic_share * (SYNTHETIC_COST - 1)))

    folders = output_folders(run)
    plan = Plan.of(planned, rates, hardware, folders)
    on_main(lambda: plan.write(run.folder))
    run.show(render_plan(plan, planned, hardware, folders, derived_draft_bytes=run.draft_spec.disk_bytes))


def _sample_prompts(run: Run) -> _PromptSample:
    data = run.config.data
    if not data.reads_prompts:
        return _PromptSample(prompts=None, num_prompts=0)

    read_log = open_read_log(data.dataset_spec)
    conversations = stream_conversations(data.dataset_spec, read_log)
    sample = list(itertools.islice(conversations, _NUM_SAMPLED_PROMPTS))
    num_prompts = len(sample) + sum(1 for _ in conversations)

    prompts = encode_prompts(sample, run.encoder, read_log)
    show_first_prompt(run.source.tokenizer, prompts[0].token_ids, prompts[0].place)
    return _PromptSample(PromptTable(list(to_record_batches(prompts))), num_prompts)


def _reason_not_to_measure(run: Run, planned: PlannedRun, hardware: Hardware) -> str | None:
    config = run.config
    if config.plan.names_gpus:
        return "they are for the GPUs that plan.gpus and plan.gpu name"
    if config.plan.measure is False:
        return "plan.measure is false"

    advice = advise_on_memory(planned, hardware)
    if advice.changes or not advice.can_fit:
        return "the run does not fit this machine's memory"
    if hardware.num_ranks > 1 and config.train.strategy == "single":
        return "train.strategy=single trains on one rank"
    if config.plan.measure:
        return None

    remedy = "plan.measure=true times it here"
    if config.target.runs_in_vllm or config.generate.server.url:
        return f"a server runs the target; {remedy}"
    # A login node has no GPU, and may have a large target's weights on its disk.
    models = [model for model in (run.source, planned.draft) if model]
    is_large = sum(weight_bytes(model, stored_dtype(model)) for model in models) > _MAX_DOWNLOAD_BYTES
    has_weights = all(any(model.folder.glob("*.safetensors")) for model in models)
    if is_large and (hardware.is_cpu or not has_weights):
        return f"the models are large, and {'this machine has no GPU' if has_weights else 'not downloaded'}; {remedy}"
    return None


def _measure(run: Run, planned: PlannedRun, estimated: Rates, sample: _PromptSample) -> Rates:
    """Runs each stage briefly, in a folder that is deleted afterwards."""
    log.info("plan: timing short trials on this machine. plan.measure=false skips them.")
    process_group = run.process_group
    folder = run.folder / process_group.on_main(lambda: f".trial-{uuid.uuid4().hex[:8]}")

    config = copy.deepcopy(run.config)
    config.stage = "all"
    config.run_dir = str(folder)
    config.tracker = "none"
    config.corpus.path = None
    config.train.data_fraction = 1.0

    with ExitStack() as cleanup:
        if process_group.is_main:
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        trial_run = Run(config, process_group)
        cleanup.callback(trial_run.stop_vllm)
        if config.target.runs_in_vllm:
            trial_run.vllm.check(will_train=True, needs_states=True)

        per_answer = _time_one_batch(trial_run, planned, sample.prompts)
        trials = Trials(trial_run, planned, estimated, folder / "trials")
        rates = trials.time_target(per_answer)

        drafters = {}
        for drafter in planned.drafters:
            trial = trials.time_drafter(drafter, rates.drafters[drafter.method], _TRAINING_SECONDS)
            trials.prepare_adaptive_policy(trial)
            accepted_length = max(trial.rates.accepted_length, _MIN_ACCEPTED_LENGTH)
            drafters[drafter.method] = replace(
                trial.rates, export=trials.time_export(trial), accepted_length=accepted_length
            )
        process_group.barrier()
    return replace(rates, drafters=drafters)


def _time_one_batch(run: Run, planned: PlannedRun, prompts: PromptTable | None) -> float:
    """Generates a corpus that fills one batch on each rank, and returns the seconds of an answer."""
    config = run.config
    is_cpu = run.placement.device.type == "cpu"
    batch_size = config.generate.batch_size or (CPU_BATCH_SIZE if is_cpu else MAX_GPU_BATCH_SIZE)
    count = max(batch_size * run.process_group.size, CPU_BATCH_SIZE)
    layer_ids = [layer_id for drafter in planned.drafters for layer_id in drafter.aux_layer_ids]

    if prompts and len(np.unique(prompts.first_turn_keys())) >= MIN_GROUPS:
        config.data.synthetic_rows = 0
        # Evenly spaced in length, so that the mean length is the sample's.
        count = min(count, len(prompts))
        positions = ((np.arange(count) + 0.5) * len(prompts) / count).astype(int)
        chosen = prompts[np.sort(np.argsort(prompts.prompt_lengths(), kind="stable")[positions])]
        given = TokenisedPrompts(PromptSummary("trial", None, ReadSummary()), list(to_record_batches(chosen)))
        builder = CorpusBuilder(run, first_addition(run, given, replaced=None))
        return time_generation(run, lambda: answer(run, builder, layer_ids, reserved_bytes=0)) / count

    config.data.synthetic_rows = min(count, config.data.num_synthetic_rows)
    stage = GenerateStage(run, will_train=True)
    return time_generation(run, lambda: stage.execute(layer_ids, reserved_bytes=0)) / config.data.synthetic_rows
