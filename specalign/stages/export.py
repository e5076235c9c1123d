"""stage=export: each drafter's best checkpoint, ready to serve."""

import logging

from specalign.drafters.registry import get_method
from specalign.drafters.stored import MANIFEST, StoredDrafter, write_manifest
from specalign.errors import require
from specalign.evaluation.report import FORMAT_VERSION, fastest
from specalign.files import read_versioned, staged_folder
from specalign.stages.run import Run
from specalign.training.checkpoints import best_checkpoint

log = logging.getLogger(__name__)


def export(run: Run, drafters: dict[str, list[StoredDrafter]]) -> None:
    for name, checkpoints in drafters.items():
        best, folder = best_checkpoint(checkpoints), run.folder / "export" / name
        manifest = best.manifest | {"draft_shape": _chosen_shape(run, best)}
        require(
            (folder / MANIFEST).exists() or not folder.exists() or not any(folder.iterdir()),
            f"{folder} holds files that are not an export of specalign. Move them away.",
        )
        stored = dict(StoredDrafter.open(folder).manifest)
        files = stored.pop("files", None)
        if files and all((folder / file).exists() for file in files):
            if stored | {"draft_shape": None} == manifest | {"draft_shape": None}:
                write_manifest(folder, manifest | {"files": files})
                log.info("export: %s already holds %s step %d.", folder, name, best.step)
                continue
            # The older export may be all that is left of its checkpoint.
            require(
                run.config.overwrite,
                f"{folder} holds another checkpoint than the best one, {best.folder}. Move it away, or give "
                "overwrite=true to replace it.",
            )
        with staged_folder(folder) as staging:
            get_method(best.method).export(best.folder, staging, run.source)
            files = sorted(path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file())
            write_manifest(staging, manifest | {"files": files})
        log.info("export: wrote %s step %d to %s.", name, best.step, folder)


def _chosen_shape(run: Run, checkpoint: StoredDrafter) -> str | None:
    """The shape in which this checkpoint was fastest on the validation rows, if it has been timed."""
    if not run.report_file.exists():
        return None
    timed = read_versioned(run.report_file, FORMAT_VERSION)["validation_results"]
    choice = fastest(
        [result for result in timed if (result["name"], result["step"]) == (checkpoint.name, checkpoint.step)]
    )
    return choice["draft_shape"] if choice else None
