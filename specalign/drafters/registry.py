"""Finds methods by folder name. Each folder holds the same files:

settings.py   `Settings`, a dataclass that does not import torch
model.py      `prepare(settings, target, draft)` checks the pair and names the taps; `build(settings, setup)`;
              `footprint(settings, target, draft)`; `adopt(settings, start, target, draft)` checks a warm start, and
              gives the settings that its weights fix
objective.py  `objective(module, batch, context)`
proposer.py   `load(folder, target)`, for a checkpoint or an export
export.py     `save(module, folder)` writes a checkpoint; `export(checkpoint, folder, target)`
serving.py    see `Serving`
published.py  see `Published`; only where other trainers save such drafters
"""

import importlib
import importlib.util
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from specalign.drafters.settings import MethodSettings
from specalign.utils.errors import require_choice

if TYPE_CHECKING:
    from specalign.data.batches import Batch
    from specalign.decoding.draft import Proposer
    from specalign.drafters.common.scoring import LossContext
    from specalign.drafters.formats.portable import PortableWeights
    from specalign.drafters.module import DrafterModule
    from specalign.engines.registry import SupportByEngine
    from specalign.target.runner import ModelRunner
    from specalign.target.source import ModelSource


class Serving(Protocol):
    def outline(self, settings: Any, target: "ModelSource") -> dict[str, Any]:
        """As much of a drafter's config.json as `routes` reads, before it is trained."""

    def routes(self, config: dict[str, Any], target: "ModelSource") -> "SupportByEngine":
        """How each engine runs the drafter with this config.json, or why it cannot."""

    def write_layouts(self, folder: Path, target: "ModelSource", draft_length: int) -> dict[str, str]:
        """Adds other layouts to a portable export. Returns what each is, by its path there."""


class Published(Protocol):
    def recognises(self, folder: Path, config: dict[str, Any]) -> bool:
        """The folder may not hold its pickled weights yet."""

    def read(self, folder: Path, config: dict[str, Any], target: "ModelRunner") -> "list[Weights]":
        """In the portable layout. A config that can be read in several ways gives each, the likeliest first."""

    def load(self, weights: "PortableWeights", folder: Path, target: "ModelRunner") -> "Proposer": ...


@dataclass(frozen=True)
class Method:
    name: str
    prepare: "Callable[[Any, ModelSource, ModelSource | None], tuple[int, ...]]"
    build: "Callable[[Any, Setup], DrafterModule]"
    memory_estimate: "Callable[[Any, ModelSource, ModelSource | None], Footprint]"
    adopt: "Callable[[Any, Path, ModelSource, ModelSource | None], dict[str, Any]]"
    objective: "Callable[[Any, Batch, LossContext], Outcome]"
    load: "Callable[[Path, LanguageModel], Proposer]"
    save: Callable[[Any, Path], None]
    export: "Callable[[Path, Path, ModelSource], None]"
    serving: Serving
    published: Published | None


def method_names() -> list[str]:
    return sorted(
        module.name for module in pkgutil.iter_modules([str(Path(__file__).with_name("methods"))]) if module.ispkg
    )


def settings_class(name: str) -> type[MethodSettings]:
    return _part(name, "settings").Settings


def get_method(name: str) -> Method:
    require_choice("method", name, method_names())
    model, objective, proposer, export = (_part(name, part) for part in ("model", "objective", "proposer", "export"))
    from_model = model.prepare, model.build, model.memory_estimate, model.adopt
    is_published = importlib.util.find_spec(f"specalign.drafters.methods.{name}.published")
    elsewhere = _part(name, "serving"), _part(name, "published") if is_published else None
    return Method(name, *from_model, objective.objective, proposer.load, export.save, export.export, *elsewhere)


def _part(name: str, part: str) -> Any:
    return importlib.import_module(f"specalign.drafters.methods.{name}.{part}")
