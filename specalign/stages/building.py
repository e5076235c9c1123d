"""Generates, trains, evaluates and exports, as far as the stage table asks for each."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext

from specalign.config.remembered import Preset, remember
from specalign.stages.evaluate import evaluate
from specalign.stages.export import export
from specalign.stages.preflight import LockedWork, check_and_lock, check_export_settings
from specalign.stages.train import train
from specalign.utils.errors import require
from specalign.utils.memory import release_memory
from specalign.workspace.drafter_selection import choose_drafters_to_train, current_drafters
from specalign.workspace.evaluation.server import connect
from specalign.workspace.run import Run


def build(run: Run, preset: Preset | None, before_evaluation: Callable[[], None] = lambda: None) -> list[str]:
    """Returns the drafters that it exported or, if the stage makes no exports, those that it trained."""
    stage = run.config.stage_spec
    methods_by_name = choose_drafters_to_train(run)
    engine_benchmark = connect(run)

    with with_corpus(run, preset, methods_by_name) as work:
        train(run, work.pending.trainings)
        run.process_group.barrier()
        run.stop_vllm()
        run.unload_layerless_target()

        if stage.makes_report:
            before_evaluation()
            with run.stopwatch.timing("evaluate"):
                evaluate(run, current_drafters(run), reuse=stage.is_whole_run, engine=engine_benchmark)
        if stage.makes_exports:
            release_memory()
            with run.stopwatch.timing("export"):
                return _export(run)
    return list(methods_by_name)


@contextmanager
def with_corpus(
    run: Run, preset: Preset | None, methods_by_name: dict[str, str], before_work: Callable[[], None] = lambda: None
) -> Iterator[LockedWork]:
    """Checks the whole command, takes its locks for the block, and generates what the corpus lacks."""
    check_export_settings(run, methods_by_name)
    with ExitStack() as locks:
        work = check_and_lock(run, methods_by_name, locks)
        run.process_group.on_main(lambda: remember(run.config, preset))
        before_work()

        with run.stopwatch.timing("generate") if work.pending.writes_corpus else nullcontext():
            _generate(run, work)
        yield work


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
