"""Runs one command: checks everything first, then runs the stages that it needs, and ends with what to do next."""

from collections.abc import Sequence
from contextlib import ExitStack

from specalign.config.remembered import remember
from specalign.config.schema import Config
from specalign.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from specalign.stages.closing import FinishedCommand, print_closing_lines
from specalign.stages.download import download
from specalign.stages.evaluate import evaluate
from specalign.stages.export import export
from specalign.stages.importing import import_drafter
from specalign.stages.plan import print_plan
from specalign.stages.preflight import LockedWork, check_and_lock, check_export_settings
from specalign.stages.train import train
from specalign.utils.errors import require
from specalign.utils.memory import release_memory
from specalign.workspace.drafter_selection import choose_drafters_to_train, current_drafters
from specalign.workspace.evaluation.server import connect
from specalign.workspace.run import Run


def run_pipeline(
    config: Config,
    preset: str | None,
    process_group: ProcessGroup = SINGLE_PROCESS,
    overrides: Sequence[str] = (),
) -> None:
    """Runs the command on every rank. `overrides` are its `key=value` arguments, for suggesting the next command."""
    run = Run(config, process_group)
    drafter_names = []

    match config.stage:
        case "download":
            process_group.on_main(lambda: download(run))
        case "plan":
            methods_by_name = choose_drafters_to_train(run)
            process_group.on_main(lambda: print_plan(run, methods_by_name))
        case "import":
            drafter_names = [import_drafter(run)]
            remember(config, preset)
        case _:
            drafter_names = _build(run, preset)

    if process_group.is_main:
        print_closing_lines(FinishedCommand(run, drafter_names, overrides))


def _build(run: Run, preset: str | None) -> list[str]:
    """Generates, trains, evaluates and exports, as far as the stage table asks for each.

    Returns the names of the drafters that it exported or, if the stage makes no exports, of those that it trained.
    """
    stage = run.config.stage_spec
    methods_by_name = choose_drafters_to_train(run)
    engine_benchmark = connect(run)
    check_export_settings(run, methods_by_name)

    with ExitStack() as locks:
        locks.callback(run.stop_vllm)
        work = check_and_lock(run, methods_by_name, locks)
        run.process_group.on_main(lambda: remember(run.config, preset))

        _generate(run, work)
        train(run, work.pending.trainings)
        run.process_group.barrier()
        run.stop_vllm()
        run.unload_layerless_target()

        if stage.makes_report:
            reuses_report = stage.is_whole_run
            evaluate(run, current_drafters(run), reuses_report, engine_benchmark)
        if stage.makes_exports:
            release_memory()
            return _export(run)
    return list(methods_by_name)


def _generate(run: Run, work: LockedWork) -> None:
    pending = work.pending
    if pending.generation is None:
        return

    aux_layer_ids = [layer_id for training in pending.trainings for layer_id in training.aux_layer_ids]
    pending.generation.execute(aux_layer_ids, work.reserved_bytes)
    if pending.writes_corpus:
        run.process_group.on_main(work.corpus_lock.downgrade)


def _export(run: Run) -> list[str]:
    drafters = current_drafters(run)
    require(
        drafters or run.config.stage_spec.is_whole_run,
        f"No checkpoint was trained on this corpus and runs in {run.config.serve}. Train one, then export.",
    )
    run.process_group.on_main(lambda: export(run, drafters))
    return list(drafters)
