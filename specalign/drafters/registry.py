"""Finds methods by folder name. Each folder holds the same five files:

settings.py   `Settings`, a dataclass that does not import torch
model.py      `prepare(settings, target, draft)` checks the pair and names the taps; `build(settings, setup)`;
              `footprint(settings, target, draft)`
objective.py  `objective(module, batch, context)`
proposer.py   `load(folder, target)`, for a checkpoint or an export
export.py     `save(module, folder)` writes a checkpoint; `export(checkpoint, folder, target)`
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specalign.drafters.settings import MethodSettings
from specalign.errors import require_choice

if TYPE_CHECKING:
    from specalign.data.batches import Batch
    from specalign.decoding.draft import Proposer
    from specalign.drafters.base import DrafterModule, Footprint, LossContext, Outcome, Setup
    from specalign.target.model import LanguageModel
    from specalign.target.source import ModelSource


@dataclass(frozen=True)
class Method:
    name: str
    prepare: "Callable[[Any, ModelSource, ModelSource | None], tuple[int, ...]]"
    build: "Callable[[Any, Setup], DrafterModule]"
    footprint: "Callable[[Any, ModelSource, ModelSource | None], Footprint]"
    objective: "Callable[[Any, Batch, LossContext], Outcome]"
    load: "Callable[[Path, LanguageModel], Proposer]"
    save: Callable[[Any, Path], None]
    export: "Callable[[Path, Path, ModelSource], None]"


def method_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.ispkg)


def settings_class(name: str) -> type[MethodSettings]:
    return _part(name, "settings").Settings


def get_method(name: str) -> Method:
    require_choice("method", name, method_names())
    model, objective, proposer, export = (_part(name, part) for part in ("model", "objective", "proposer", "export"))
    from_model = model.prepare, model.build, model.footprint
    return Method(name, *from_model, objective.objective, proposer.load, export.save, export.export)


def _part(name: str, part: str) -> Any:
    return importlib.import_module(f"specalign.drafters.{name}.{part}")
