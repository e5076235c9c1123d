"""Resolves `train.optimizer` for one drafter."""

from specalign.data.recipe import OPTIMIZER, Recipe, without_defaults
from specalign.drafters.method import Method
from specalign.kernels.path import KernelPath
from specalign.training.settings import TrainSettings

ADAMW = "adamw"
MUON = "muon"


def choose_optimiser(settings: TrainSettings, method: Method, is_warm_start: bool) -> KernelPath:
    """Returns the optimiser's name, and the reason if it is not Muon."""
    if settings.optimizer == ADAMW:
        return KernelPath(ADAMW, "as requested")
    if not method.supports_muon:
        return KernelPath(ADAMW, f"{method.name} has no Muon")
    if settings.optimizer == MUON:
        return KernelPath(MUON)

    if is_warm_start:
        return KernelPath(ADAMW, "a warm start takes Muon only with train.optimizer=muon")
    for key in ("weight_decay", "offload_optimizer"):
        if getattr(settings, key):
            return KernelPath(ADAMW, f"train.{key} applies only to it")
    return KernelPath(MUON)


def with_optimiser(recipe: Recipe, name: str) -> Recipe:
    """Puts an optimiser in a drafter's recipe. Muon's settings are no input of a training with AdamW."""
    if name == ADAMW:
        recipe = {key: value for key, value in recipe.items() if not key.startswith("train.muon_")}
    return without_defaults(recipe | {OPTIMIZER: name})
