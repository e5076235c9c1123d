"""Connects to the running engine that `eval.server` names, and finds the export that it serves."""

from specalign.decoding.shapes import DraftShape
from specalign.drafters.formats.manifest import MANIFEST
from specalign.drafters.stored import StoredDrafter
from specalign.engines.meters import MetricsClient
from specalign.engines.registry import ENGINES, OWN_DECODER
from specalign.engines.support import Unsupported, support_in
from specalign.evaluation.in_engine import EngineBenchmark
from specalign.utils.errors import UserError, require
from specalign.workspace.run import Run
from specalign.workspace.serve_command import recommended_shape


def connect(run: Run) -> EngineBenchmark | None:
    """Checks the servers and the export before anything is measured. Returns None if no server is configured."""
    settings = run.config.eval.server
    if not settings.url:
        return None
    require(
        run.process_group.size == 1, "eval.server.url needs an otherwise idle server. Run this command on one rank."
    )
    export = _served_export(run)

    drafting = MetricsClient(settings.url, settings.model, settings.timeout_seconds)
    plain = None
    if settings.plain_url:
        plain = MetricsClient(settings.plain_url, settings.model, settings.timeout_seconds)

    serve = run.config.serve
    title = ENGINES[drafting.engine].title
    require(serve in (OWN_DECODER, drafting.engine), f"{drafting.url} is {title}, and serve={serve}.")
    require(not plain or plain.engine == drafting.engine, f"eval.server.plain_url must be {title} too.")

    shape = _served_shape(run, export, drafting.engine)
    return EngineBenchmark(export=export, shape=shape, drafting=drafting, plain=plain)


def _served_export(run: Run) -> StoredDrafter:
    """Opens the export that `name` gives or, without a name, the run's only one."""
    name = run.config.name
    exported = sorted(path.parent.name for path in run.exports_folder.glob(f"[!.]*/{MANIFEST}"))
    is_identified = name in exported if name else len(exported) == 1
    require(
        is_identified,
        f"Give name= for the export that the server runs. {run.folder} has exported: {', '.join(exported) or 'none'}.",
    )
    return StoredDrafter.open(run.exports_folder / (name or exported[0]))


def _served_shape(run: Run, export: StoredDrafter, engine: str) -> DraftShape:
    """Returns the shape that the server drafts: `eval.server.draft_shape`, or else that of the export's model card."""
    title = ENGINES[engine].title
    support = support_in(export.engine_support(run.source), engine, export.method)
    if isinstance(support, Unsupported):
        raise UserError(f"{title} cannot run {export.name}: {support.reason}.")

    if given_shape := run.config.eval.server.draft_shape:
        shape = DraftShape.parse(given_shape)
    else:
        assert export.export is not None
        shape = recommended_shape(export.export, support)

    can_draft = shape == support.closest_shape(shape) and (support.drafts_trees or not shape.is_tree)
    require(can_draft, f"{title} cannot draft {shape} (eval.server.draft_shape) with {export.name}.")
    return shape
