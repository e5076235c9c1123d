"""stage=export: writes one checkpoint of each drafter as a checked folder that is ready to serve."""

from collections.abc import Collection

from specalign.drafters.stored import StoredDrafter
from specalign.export.folder import card_for_hub, export_checkpoint
from specalign.export.hub import push
from specalign.export.merged_target import check_merged_target, export_merged_target
from specalign.training.checkpoints import best_checkpoint
from specalign.utils.errors import require
from specalign.workspace.run import Run


def export(run: Run, drafters: dict[str, list[StoredDrafter]]) -> None:
    """Exports each drafter and, if the settings say so, pushes it to the Hub and logs it with the tracker."""
    settings = run.config.export
    require_one_if_needed(run, drafters)
    check_merged_target(run, drafters)
    export_merged_target(run)

    for name, checkpoints in drafters.items():
        with run.lock(f"export-{name}") as lock:
            require(lock.acquire(write=True), f"Another command is exporting {name}. Wait for it, or stop it.")
            checkpoint = _choose_checkpoint(checkpoints, settings.step)
            exported = export_checkpoint(run, checkpoint, run.exports_folder / name)
            if repository := settings.push_to:
                card = card_for_hub(exported, run.source, repository)
                push(exported, card, repository, is_private=settings.private)

    if run.config.track_exports:
        with run.tracker("export") as tracker:
            for name in drafters:
                tracker.log_folder(f"{run.folder.resolve().name}-{name}", run.exports_folder / name)


def require_one_if_needed(run: Run, names: Collection[str]) -> None:
    """Refuses `export.step` and `export.push_to` if the command covers several drafters."""
    settings = run.config.export
    needs_one_drafter = settings.step is not None or bool(settings.push_to)
    require(
        len(names) <= 1 or not needs_one_drafter,
        f"export.step and export.push_to are for one drafter. Give name= as one of: {', '.join(names)}.",
    )


def _choose_checkpoint(checkpoints: list[StoredDrafter], step: int | None) -> StoredDrafter:
    """Returns the checkpoint of `step` or, without one, the best on the validation examples."""
    if step is None:
        return best_checkpoint(checkpoints)
    by_step = {checkpoint.step: checkpoint for checkpoint in checkpoints}
    require(step in by_step, f"{checkpoints[0].name} has no step {step}. It has: {list(by_step)}.")
    return by_step[step]
