"""stage=export: each drafter's best checkpoint, ready to serve."""

import logging

from specalign.drafters.registry import get_method
from specalign.drafters.stored import MANIFEST, StoredDrafter, write_manifest
from specalign.errors import require
from specalign.evaluation.report import fastest
from specalign.files import staged_folder
from specalign.stages.evaluate import read_report
from specalign.stages.run import Run
from specalign.training.checkpoints import best_checkpoint

log = logging.getLogger(__name__)


def export(run: Run, drafters: dict[str, list[StoredDrafter]]) -> None:
    for name, checkpoints in drafters.items():
        with run.lock(f"export-{name}") as lock:
            require(lock.acquire(write=True), f"Another command is exporting {name}. Wait for it, or stop it.")
            _export(run, name, checkpoints)
    if run.config.track_exports:
        with run.tracker("export") as tracker:
            for name in drafters:
                tracker.log_folder(f"{run.folder.resolve().name}-{name}", run.folder / "export" / name)


def _export(run: Run, name: str, checkpoints: list[StoredDrafter]) -> None:
    best, folder = best_checkpoint(checkpoints), run.folder / "export" / name
    shape, earlier = _chosen_shape(run, best), StoredDrafter.open(folder).manifest
    files = earlier.get("files", [])
    is_current = earlier.items() >= best.manifest.items()
    if is_current and all((folder / file).exists() for file in files):
        write_manifest(folder, earlier | {"draft_shape": shape or earlier["draft_shape"]})
        log.info("export: %s already holds %s step %d.", folder, name, best.step)
        return
    ours = {MANIFEST, *(file.partition("/")[0] for file in files)}
    foreign = sorted(path.name for path in folder.glob("*") if path.name not in ours)
    require(not foreign, f"{folder} holds files that specalign did not write, such as {foreign[:3]}. Move them.")
    # The older export may be all that is left of its checkpoint.
    require(
        is_current or not files or run.config.overwrite,
        f"{folder} holds another checkpoint than the best one, {best.folder}. Move it away, or give "
        "overwrite=true to replace it.",
    )
    with staged_folder(folder) as staging:
        get_method(best.method).export(best.folder, staging, run.source)
        files = sorted(path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file())
        write_manifest(staging, best.manifest | {"draft_shape": shape, "files": files})
    log.info("export: wrote %s step %d to %s.", name, best.step, folder)


def _chosen_shape(run: Run, checkpoint: StoredDrafter) -> str | None:
    """The shape in which this checkpoint was fastest on the validation rows, if it has been timed."""
    report = read_report(run)
    if not report or checkpoint.manifest not in report["checkpoints"]:
        return None
    timed = [r for r in report["validation_results"] if (r["name"], r["step"]) == (checkpoint.name, checkpoint.step)]
    choice = fastest(timed)
    return choice["draft_shape"] if choice else None
