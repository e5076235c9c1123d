"""What a user types to serve a drafter."""

from pathlib import PurePosixPath

from specalign.decoding.shapes import DraftShape
from specalign.engines.registry import ENGINES, Launch, Supported
from specalign.target.source import ModelSource

MERGE_FIRST = "The target is an adapter. Engines need it merged into its base, and MERGED_TARGET stands for that model."


def engine_command(engine: str, target: ModelSource, place: str, route: Supported, shape: DraftShape) -> str:
    """`place` is the export's folder."""
    name, revision = ("MERGED_TARGET", None) if target.adapter else (target.name, target.revision)
    drafter = f"{place}.gguf" if route.path is None else str(PurePosixPath(place, route.path))
    return ENGINES[engine].command(Launch(name, revision, drafter, route, shape))


def own_command(target: ModelSource, place: str, shape: str | None = None) -> str:
    options = {"draft_shape": shape, "revision": target.revision}
    arguments = [repr(target.name), repr(place), *(f"{key}={value!r}" for key, value in options.items() if value)]
    call = f"SpeculativeDecoder.from_pretrained({', '.join(arguments)})"
    return f"from specalign import SpeculativeDecoder\ndecoder = {call}"
