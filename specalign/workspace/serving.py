"""Decides which drafters the engine of `serve` can run, and so which are trained, evaluated and exported."""

import logging

from specalign.drafters.registry import get_method
from specalign.drafters.stored import StoredDrafter
from specalign.engines.registry import ENGINES, OWN_DECODER, SupportByEngine
from specalign.engines.support import Support, Supported, Unsupported, support_in
from specalign.utils.errors import UserError, require
from specalign.workspace.run import Run

log = logging.getLogger(__name__)


def serving_support(run: Run, stored: StoredDrafter) -> Support:
    """Says how the engine of `serve` runs this drafter, or why it cannot."""
    if run.config.serve == OWN_DECODER:
        return Supported(OWN_DECODER, drafts_trees=True)
    return _support_in_chosen_engine(run, stored.method, stored.engine_support(run.source))


def require_servable(run: Run, stored: StoredDrafter) -> None:
    """Raises a `UserError` if the engine of `serve` cannot run this drafter."""
    support = serving_support(run, stored)
    if isinstance(support, Unsupported):
        raise UserError(f"{_cannot_run(run, stored.name, support)} To take it anyway, set serve={OWN_DECODER}.")


def servable(run: Run, drafters: dict[str, list[StoredDrafter]]) -> dict[str, list[StoredDrafter]]:
    """Leaves out the drafters that the engine cannot run. For one that the user named, that is an error."""
    kept = {}
    for name, checkpoints in drafters.items():
        if run.config.name:
            require_servable(run, checkpoints[-1])

        support = serving_support(run, checkpoints[-1])
        if isinstance(support, Unsupported):
            log.warning("%s It is left out.", _cannot_run(run, name, support))
        else:
            kept[name] = checkpoints
    return kept


def will_run_in(run: Run, method: str, engine: str) -> bool:
    """Returns whether the engine's current release will run this method's drafter, once it is trained."""
    support = _support_before_training(run, method).get(engine)
    return isinstance(support, Supported) and not support.is_retired


def worth_training(run: Run, names: dict[str, str]) -> dict[str, str]:
    """Returns the part of `names`, which maps each drafter to its method, that the engine will be able to run.

    A method that the engine lacks is skipped, unless the user asked for it. Settings that the engine cannot run are
    always an error.
    """
    kept = {}
    for name, method in names.items():
        support_by_engine = _support_before_training(run, method)
        if run.config.serve == OWN_DECODER:
            _warn_of_silent_failures(name, support_by_engine)
            kept[name] = method
            continue

        support = _support_in_chosen_engine(run, method, support_by_engine)
        if isinstance(support, Supported):
            if support.note:
                log.warning("%s: %s", name, support.note)
            kept[name] = method
            continue

        own_entry = support_by_engine.get(run.config.serve)
        are_settings_at_fault = isinstance(own_entry, Unsupported) and not own_entry.is_whole_method
        require(
            not _is_asked_for(run, method) and not are_settings_at_fault,
            f"{_cannot_run(run, name, support)}\nChange that, train another method, or set serve={OWN_DECODER}.",
        )
        log.info("%s It is skipped.", _cannot_run(run, name, support))
    return kept


def _support_before_training(run: Run, method_name: str) -> SupportByEngine:
    """Works out each engine's support from the warm start's config or, without one, from the method's settings."""
    method = get_method(method_name)
    warm_start = run.start_of(method_name)
    config = warm_start.config if warm_start else method.planned_config(run.config.method(method_name), run.source)
    return method.engine_support(config, run.source)


def _warn_of_silent_failures(name: str, support_by_engine: SupportByEngine) -> None:
    """Names each engine that would load this drafter and run it wrongly, with no error."""
    for engine, support in support_by_engine.items():
        if isinstance(support, Unsupported) and support.is_silent:
            log.warning("Do not serve %s in %s: %s.", name, ENGINES[engine].title, support.reason)


def _support_in_chosen_engine(run: Run, method: str, support_by_engine: SupportByEngine) -> Support:
    """Looks up the engine of `serve`. A method that only its older releases run counts only if it was asked for."""
    support = support_in(support_by_engine, run.config.serve, method)
    if isinstance(support, Supported) and support.is_retired and not _is_asked_for(run, method):
        return Unsupported(f"{support.note} Name the drafter, or give methods=[{method}], to take it anyway")
    return support


def _is_asked_for(run: Run, method: str) -> bool:
    """Returns whether the user chose this drafter or method explicitly."""
    config = run.config
    if config.name or config.stage in ("import", method):
        return True
    return method in (config.methods or ())


def _cannot_run(run: Run, name: str, unsupported: Unsupported) -> str:
    engine = run.config.serve
    return f"{ENGINES[engine].title} (serve={engine}) cannot run {name}: {unsupported.reason}."
