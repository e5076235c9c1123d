"""What `serve` allows, and the running engine that `eval.server` names."""

import logging
from dataclasses import replace

from specalign.decoding.shapes import DraftShape
from specalign.drafters.formats.manifest import MANIFEST
from specalign.drafters.registry import get_method
from specalign.drafters.stored import StoredDrafter
from specalign.engines.commands import MERGE_FIRST, engine_command, own_command
from specalign.engines.meters import MetricsClient
from specalign.engines.registry import (
    ENGINES,
    OWN_DECODER,
    Support,
    SupportByEngine,
    Supported,
    Unsupported,
    support_in,
)
from specalign.evaluation.in_engine import EngineBenchmark
from specalign.evaluation.results import Result, is_of
from specalign.export.card import recommended_shape
from specalign.utils.errors import UserError, require
from specalign.workspace.run import Run

log = logging.getLogger(__name__)


def route(run: Run, stored: StoredDrafter) -> Support:
    """How the user's engine runs this drafter, or why it does not."""
    if run.config.serve == OWN_DECODER:
        return Supported(OWN_DECODER, drafts_trees=True)
    return _choose(run, stored.method, stored.engine_support(run.source))


def _is_asked_for(run: Run, method: str) -> bool:
    config = run.config
    return bool(config.name) or config.stage == "import" or method in (config.stage, *(config.methods or ()))


def _choose(run: Run, method: str, routes: SupportByEngine) -> Support:
    found = support_in(routes, run.config.serve, method)
    if isinstance(found, Supported) and found.is_retired and not _is_asked_for(run, method):
        return Unsupported(f"{found.note} Name the drafter, or give methods=[{method}], to take it anyway")
    return found


def _cannot_run(run: Run, name: str, unsupported: Unsupported) -> str:
    return f"{ENGINES[run.config.serve].title} (serve={run.config.serve}) cannot run {name}: {unsupported.reason}."


def worth_training(run: Run, names: dict[str, str]) -> dict[str, str]:
    """Skips a method that the engine lacks, and refuses settings under which it would not run what was trained."""
    kept = {}
    for name, method in names.items():
        serving, start = get_method(method), run.start_of(method)
        config = start.config if start else serving.planned_config(run.config.method(method), run.source)
        routes = serving.engine_support(config, run.source)
        if run.config.serve == OWN_DECODER:
            kept[name] = method
            for engine, support in routes.items():
                if isinstance(support, Unsupported) and support.is_silent:
                    log.warning("Do not serve %s in %s: %s.", name, ENGINES[engine].title, support.reason)
            continue
        found = _choose(run, method, routes)
        if isinstance(found, Supported):
            kept[name] = method
            if found.note:
                log.warning("%s: %s", name, found.note)
            continue
        require(
            not _is_asked_for(run, method) and not isinstance(routes.get(run.config.serve), Unsupported),
            f"{_cannot_run(run, name, found)}\nChange that, train another method, or set serve={OWN_DECODER}.",
        )
        log.info("%s It is skipped.", _cannot_run(run, name, found))
    return kept


def require_servable(run: Run, stored: StoredDrafter) -> None:
    if isinstance(found := route(run, stored), Unsupported):
        raise UserError(f"{_cannot_run(run, stored.name, found)} To take it anyway, set serve={OWN_DECODER}.")


def servable(run: Run, drafters: dict[str, list[StoredDrafter]]) -> dict[str, list[StoredDrafter]]:
    kept = {}
    for name, checkpoints in drafters.items():
        if run.config.name:
            require_servable(run, checkpoints[-1])
        if isinstance(found := route(run, checkpoints[-1]), Unsupported):
            log.warning("%s It is left out.", _cannot_run(run, name, found))
        else:
            kept[name] = checkpoints
    return kept


def how_to_serve(run: Run, choice: Result, drafters: dict[str, list[StoredDrafter]]) -> dict[str, str]:
    """The command for a recommendation, and what must be done before it."""
    stored = next((each for each in drafters.get(choice["name"], ()) if is_of(choice, each.manifest.to_json())), None)
    draft, engine = run.draft, run.config.serve
    place = str((run.exports_folder / stored.name).resolve()) if stored else choice["name"]
    if draft and not stored and choice["step"] == 0:
        place = draft.name
    export = "stage=all and stage=export write that folder." if stored else ""
    if engine == OWN_DECODER:
        others = " Its README.md has the commands for other engines." if stored else ""
        return {"serve_command": own_command(run.source, place, choice["draft_shape"]), "serve_note": export + others}
    # An adapter has no config. Its export will have the draft's, at the target's size.
    merged = {key: value for key, value in draft.config.to_dict().items() if key != "vocab_size"} if draft else {}
    found = get_method(choice["method"]).engine_support((stored and stored.config) or merged, run.source)[engine]
    assert isinstance(found, Supported)  # only what the engine runs is recommended
    if not stored and found.path:
        kind = "Q8_0 GGUF" if run.config.draft.quantise else "GGUF"
        found = replace(found, path=None, note=f"That file stands for a {kind} of the untrained draft.")
    notes = export, found.note, MERGE_FIRST * bool(run.source.adapter)
    command = engine_command(engine, run.source, place, found, DraftShape.parse(choice["draft_shape"]))
    return {"serve_command": command, "serve_note": " ".join(filter(None, notes))}


def connect(run: Run) -> EngineBenchmark | None:
    """Finds the servers and the export that one of them runs, before anything is measured."""
    config, settings = run.config, run.config.eval.server
    if not settings.url:
        return None
    require(
        run.process_group.size == 1, "eval.server.url needs an otherwise idle server. Run this command on one rank."
    )
    names = sorted(path.parent.name for path in run.exports_folder.glob(f"[!.]*/{MANIFEST}"))
    require(
        config.name in names if config.name else len(names) == 1,
        f"Give name= for the export that the server runs. {run.folder} has exported: {', '.join(names) or 'none'}.",
    )
    export = StoredDrafter.open(run.exports_folder / (config.name or names[0]))
    drafting = MetricsClient(settings.url, settings.model, settings.timeout_seconds)
    plain = MetricsClient(settings.plain_url, settings.model, settings.timeout_seconds) if settings.plain_url else None
    title = ENGINES[drafting.engine].title
    require(config.serve in (OWN_DECODER, drafting.engine), f"{drafting.url} is {title}, and serve={config.serve}.")
    require(not plain or plain.engine == drafting.engine, f"eval.server.plain_url must be {title} too.")
    found = support_in(export.engine_support(run.source), drafting.engine, export.method)
    if isinstance(found, Unsupported):
        raise UserError(f"{title} cannot run {export.name}: {found.reason}.")
    shape = DraftShape.parse(settings.draft_shape) if settings.draft_shape else recommended_shape(export, found)
    require(
        shape == found.fit(shape) and (found.drafts_trees or not shape.is_tree),
        f"{title} cannot draft {shape} (eval.server.draft_shape) with {export.name}.",
    )
    return EngineBenchmark(export, shape, drafting, plain)
