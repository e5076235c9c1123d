"""Builds the command or the Python snippet with which a user serves an export."""

from pathlib import PurePosixPath

from specalign.decoding.shapes import DraftShape
from specalign.engines.base import Launch
from specalign.engines.registry import ENGINES
from specalign.engines.support import Supported
from specalign.target.source import ModelSource

MERGED_FOLDER = "target"  # beside the exports
_UNMERGED = "MERGED_TARGET"


def adapter_note(target: ModelSource, merged: str | None) -> str | None:
    """Says what an engine serves in place of an adapter. `merged` is the merged model's folder, if there is one."""
    if not target.adapter:
        return None
    if merged:
        return "The target is an adapter, and the engine serves it merged into its base, as stage=export writes it."

    note = f"The target is an adapter. Engines need it merged into its base, and {_UNMERGED} stands for that model."
    if target.is_quantised:
        return f"{note} Its base is quantised, so specalign cannot merge it without changing its output."
    return f"{note} With an engine as `serve`, stage=export writes it."


def engine_command(
    engine: str, target: ModelSource, place: str, support: Supported, shape: DraftShape, merged: str | None = None
) -> str:
    """Returns the shell command that serves the target in `engine`, with the export in the folder `place`."""
    # With no path, the export lacks the engine's file, and the command names a GGUF that the user must make.
    drafter_path = f"{place}.gguf" if support.path is None else str(PurePosixPath(place, support.path))
    served = place if support.holds_target else (merged or _UNMERGED) if target.adapter else target.name
    launch = Launch(
        target=served,
        revision=target.revision if served == target.name else None,
        drafter=drafter_path,
        support=support,
        shape=shape,
    )
    return ENGINES[engine].command(launch)


def own_command(target: ModelSource, place: str, shape: str | None = None) -> str:
    """Returns the Python lines that load the export in the folder `place` into specalign's decoder."""
    arguments = [repr(target.name), repr(place)]
    if shape:
        arguments.append(f"draft_shape={shape!r}")
    if target.revision:
        arguments.append(f"revision={target.revision!r}")

    call = f"SpeculativeDecoder.from_pretrained({', '.join(arguments)})"
    return f"from specalign import SpeculativeDecoder\ndecoder = {call}"
