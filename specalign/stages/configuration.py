"""Builds a command's config: the defaults, then a preset, then what the run remembers, then the command line."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from specalign.data.settings import CORPUS_MANIFEST, CORPUS_VERSION
from specalign.drafters.registry import method_names
from specalign.errors import UserError, summary
from specalign.files import bundled, is_glob, read_versioned, write_json
from specalign.nested import flatten
from specalign.serving.engines import OWN
from specalign.stages.schema import Config, full_schema

FORMAT_VERSION = 1
RUN_FILE = "run.json"
_CORPUS_SECTIONS = ("target", "data", "generate")
_FILE_DETAILS = ("subset", "split", "column", "encoding", "text_rows")
_ALSO_REMEMBERED = ("serve", "draft", "corpus", *(f"eval.{key}" for key in ("path", *_FILE_DETAILS)))
# A folder may be someone else's. Only the command line can consent to running a model's code, or to sending a key.
_NEVER_REMEMBERED = ("target.trust_remote_code", "generate.server.")
_LOCATIONS = ("target.model", "draft.model", "data.path", "eval.path", "corpus.path")


def register_schema() -> None:
    store = ConfigStore.instance()
    store.store(name="schema", node=full_schema())
    store.store(name="methods", node={"defaults": [f"method/{name}@{name}" for name in method_names()]})


def build_config(overrides: Sequence[str]) -> tuple[Config, str | None]:
    """The checked config, and the preset under it."""
    given = {override.partition("=")[0].lstrip("+~"): override.partition("=")[2] for override in overrides}
    composed = _compose(overrides)
    remembered = _recall(composed)
    preset = remembered.pop("preset", None)
    replaced = [k for k in _LOCATIONS if k in given and _absolute(OmegaConf.select(composed, k)) != remembered.get(k)]
    # A preset's draft and sizes were meant for its own target.
    wanted = given.get("preset", None if "target.model" in replaced else preset)
    if wanted != preset:
        old, new = _set_by(preset), _set_by(wanted)
        remembered = {k: value for k, value in remembered.items() if k not in new and (k, value) not in old.items()}
        preset, replaced = wanted, replaced + [key for key in _LOCATIONS if key in new]
    elif preset is None and not (composed.target.model or remembered.get("target.model")):
        preset = "quickstart"
    if preset and "preset" not in given:
        composed = _compose([f"preset={preset}", *overrides])
    # A revision, a subset or a choice of layers belongs to the model or the data that it was given with.
    stale = {f"{key.partition('.')[0]}.{detail}" for key in replaced for detail in ("revision", *_FILE_DETAILS)}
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
        message += f": {summary(error.__cause__)}"
    return UserError(f"Bad setting: {message}\n`python -m specalign --help` lists every key.")


def corpus_folder(run_dir: str, corpus_path: str | None) -> Path:
    return Path(corpus_path).expanduser() if corpus_path else Path(run_dir).expanduser() / "corpus"


def _recall(composed: DictConfig) -> dict[str, Any]:
    """What earlier commands on this run said or, for a new run on a shared corpus, what made that corpus."""
    run_file = Path(composed.run_dir).expanduser() / RUN_FILE
    manifest = corpus_folder(composed.run_dir, composed.corpus.path) / CORPUS_MANIFEST
    for path, version in ((run_file, FORMAT_VERSION), (manifest, CORPUS_VERSION)):
        if path.exists():
            settings = read_versioned(path, version).get("settings", {})
            return {key: value for key, value in settings.items() if not key.startswith(_NEVER_REMEMBERED)}
    return {}


def corpus_settings(config: Config) -> dict[str, Any]:
    """The choice of hardware does not travel with a corpus."""
    local = ("target.device", "target.dtype", "target.linear_kernel", "target.layer_kernel", "target.shard")
    settings = _flat_settings(config, _CORPUS_SECTIONS)
    return {key: value for key, value in settings.items() if key not in local} | {"seed": config.seed}


def remember(config: Config, preset: str | None) -> None:
    path = Path(config.run_dir).expanduser() / RUN_FILE
    earlier = read_versioned(path, FORMAT_VERSION)["settings"] if path.exists() else {}
    settings = _flat_settings(config, (*_CORPUS_SECTIONS, *_ALSO_REMEMBERED))
    # The run keeps its seed when one drafter or evaluation tries another.
    seed = config.seed if config.stage in ("generate", "all") else earlier.get("seed", config.seed)
    # serve=specalign lifts an engine's limits for one command, and should not lift them for the run.
    if config.serve == OWN and config.stage != "all":
        settings["serve"] = earlier.get("serve", OWN)
    settings |= {"seed": seed, "preset": preset}
    write_json(path, {"format_version": FORMAT_VERSION, "settings": settings})


def _flat_settings(config: Config, prefixes: tuple[str, ...]) -> dict[str, Any]:
    flat = {key: value for key, value in flatten(asdict(config)).items() if key.startswith(prefixes)}
    flat = {key: value for key, value in flat.items() if not key.startswith(_NEVER_REMEMBERED)}
    if config.corpus.path and "corpus.path" in flat:
        flat["corpus.path"] = str(Path(config.corpus.path).expanduser().resolve())
    if "data.mix" in flat:
        flat["data.mix"] = [part | {"path": _absolute(str(part["path"]))} for part in flat["data.mix"]]
    return {key: _absolute(value) if key in _LOCATIONS else value for key, value in flat.items()}


def _absolute(location: str | None) -> str | None:
    """A later command may start in another folder. Hub ids stay as they are."""
    path = Path(location or "").expanduser()
    return str(path.resolve()) if location and (path.exists() or is_glob(location)) else location
