"""Describes how an engine runs a drafter, or why it cannot."""

from dataclasses import dataclass

from specalign.decoding.shapes import DraftShape

_NO_DEPTH_LIMIT = 1 << 30


@dataclass(frozen=True)
class Supported:
    """Says how one engine runs one drafter."""

    # The engine's name for the method, such as vLLM's "eagle3".
    algorithm: str
    # What the engine loads, relative to the export. None if the user must make that file, as `note` explains.
    path: str | None = ""
    # The export is a copy of the target with the drafter in it, and is served in the target's place.
    holds_target: bool = False
    drafts_trees: bool = False
    max_depth: int = _NO_DEPTH_LIMIT
    # The draft length of a block drafter. A shorter draft would give it a block size that it was never trained on.
    block: int | None = None
    # Further flags for the serve command.
    flags: tuple[str, ...] = ()
    # What the user should know before serving, in whole sentences.
    note: str = ""
    # The engine's current release has dropped the method. `note` names the releases that have it.
    is_retired: bool = False

    def closest_shape(self, shape: DraftShape) -> DraftShape:
        """Returns the closest shape to `shape` whose depth the engine can draft with this drafter."""
        if self.block:
            return DraftShape.chain(self.block)
        return shape.at_most(self.max_depth)


@dataclass(frozen=True)
class Unsupported:
    """Says why an engine cannot run a drafter as it was trained."""

    # A clause in which "it" is the engine, such as "it has no medusa drafters".
    reason: str
    # The engine would load the drafter, and run it wrongly with no error.
    is_silent: bool = False
    # No setting would help, so `stage=all` skips the method as one that the engine lacks.
    is_whole_method: bool = False

    @classmethod
    def would_ignore(cls, what: str) -> "Unsupported":
        """Reports a weight or a setting of the drafter that the engine would silently ignore."""
        return cls(f"it would ignore {what}", is_silent=True)


Support = Supported | Unsupported

SupportByEngine = dict[str, Support]
"""One drafter's support, by engine name. An engine that lacks the whole method has no entry."""


def support_in(support: SupportByEngine, engine: str, method: str) -> Support:
    """Looks up one engine's support. An engine with no entry is reported as lacking the method."""
    return support.get(engine, Unsupported(f"it has no {method} drafters"))
