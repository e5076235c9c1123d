"""Builds a command's config: the defaults, then a preset, then what the run remembers, then the command line."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from specalign.config.remembered import FILE_DETAILS, LOCATION_KEYS, absolute_location, recall
from specalign.config.schema import Config, full_schema
from specalign.drafters.registry import method_names
from specalign.utils.errors import UserError, first_line
from specalign.utils.files import bundled
from specalign.utils.nested import flatten


def register_schema() -> None:
    store = ConfigStore.instance()
    store.store(name="schema", node=full_schema())
    store.store(name="methods", node={"defaults": [f"method/{name}@{name}" for name in method_names()]})


def build_config(overrides: Sequence[str]) -> tuple[Config, str | None]:
    """The checked config, and the preset under it."""
    given = {override.partition("=")[0].lstrip("+~"): override.partition("=")[2] for override in overrides}
    composed = _compose(overrides)
    remembered = recall(composed.run_dir, composed.corpus.path)
    preset = remembered.pop("preset", None)
    replaced = [
        k for k in LOCATION_KEYS if k in given and absolute_location(OmegaConf.select(composed, k)) != remembered.get(k)
    ]
    # A preset's draft and sizes were meant for its own target.
    wanted = given.get("preset", None if "target.model" in replaced else preset)
    if wanted != preset:
        old, new = _set_by(preset), _set_by(wanted)
        remembered = {k: value for k, value in remembered.items() if k not in new and (k, value) not in old.items()}
        preset, replaced = wanted, replaced + [key for key in LOCATION_KEYS if key in new]
    elif preset is None and not (composed.target.model or remembered.get("target.model")):
        preset = "quickstart"
    if preset and "preset" not in given:
        composed = _compose([f"preset={preset}", *overrides])
    # A revision, a subset or a choice of layers belongs to the model or the data that it was given with.
    stale = {f"{key.partition('.')[0]}.{detail}" for key in replaced for detail in ("revision", *FILE_DETAILS)}
    stale |= {"draft.layers", "draft.num_layers", "draft.quantise"} if "draft.model" in replaced else set()
    stale |= {"draft.layers", "draft.num_layers"} if given.keys() & {"draft.layers", "draft.num_layers"} else set()
    # One file takes the place of a mix, and a mix that of a file.
    for key, other in (("data.path", "data.mix"), ("data.mix", "data.path")):
        if key in given and other not in given and OmegaConf.select(composed, key):
            remembered[other] = [] if other == "data.mix" else None
    try:
        # Merging into the schema again refuses the keys that a leading + has added.
        typed = OmegaConf.merge(OmegaConf.structured(full_schema()), OmegaConf.to_container(composed, resolve=True))
        for key in remembered.keys() - given.keys() - stale:
            value = remembered[key]
            OmegaConf.update(typed, key, value.replace("${", "\\${") if isinstance(value, str) else value)
        config = cast(Config, OmegaConf.to_object(typed))
    except OmegaConfBaseException as error:
        raise config_error(error) from error
    config.check()
    return config, preset


def _set_by(preset: str | None) -> dict[str, Any]:
    if preset is None:
        return {}
    defaults, chosen = (flatten(cast(dict, OmegaConf.to_container(_compose(o)))) for o in ([], [f"preset={preset}"]))
    return {key: value for key, value in chosen.items() if value != defaults[key]}


def _compose(overrides: Sequence[str]) -> DictConfig:
    register_schema()
    is_running = GlobalHydra.instance().is_initialized()
    try:
        with nullcontext() if is_running else initialize_config_dir(str(bundled("conf")), version_base="1.3"):
            return compose("config", list(overrides))
    except (HydraException, OmegaConfBaseException) as error:
        raise config_error(error) from error


def config_error(error: BaseException) -> UserError:
    # Hydra's advice to add an unknown key with + would only lead to another refusal.
    message = re.sub(
        r"\s*(To append to your config|Config search path|full_key:|See https).*", "", str(error), flags=re.S
    )
    if isinstance(error.__cause__, OmegaConfBaseException):
        message += f": {first_line(error.__cause__)}"
    return UserError(f"Bad setting: {message}\n`python -m specalign --help` lists every key.")
