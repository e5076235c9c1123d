"""Builds a command's config from five sources, of which the later wins.

They are the defaults in conf/, a preset, the settings that the run folder remembers, the user's own config file, and
the command line.
"""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from specalign.cli.arguments import for_hydra
from specalign.cli.errors import config_error
from specalign.cli.own_files import OwnFiles
from specalign.config.command import Command
from specalign.config.gpus import GPU_MODELS
from specalign.config.remembered import FILE_OPTIONS, LOCATION_KEYS, Preset, absolute_location, harmless, recall
from specalign.config.schema import Config, full_schema
from specalign.drafters.formats.manifest import MANIFEST, read_manifest
from specalign.drafters.registry import method_names
from specalign.target.hub import locate
from specalign.utils.command_line import escape_interpolation, quote_for_hydra
from specalign.utils.digests import checksum
from specalign.utils.nested import flatten
from specalign.utils.paths import bundled

log = logging.getLogger(__name__)

HYDRA_VERSION = "1.3"
_NO_FILES = OwnFiles()
_DEFAULT_PRESET = "quickstart"  # applies when nothing names a target
# The runs of release 6742450 record only their preset's name. These are its values that have changed since.
_FIRST_PRESETS: dict[str, dict[str, Any]] = {
    "quickstart": {"generate.max_new_tokens": 64, "distill.epochs": 0.5, "medusa.epochs": 2, "eval.shapes": ["auto"]},
    "llama3.1-8b": {"train.max_length": 2048},
    "qwen3-8b": {"train.max_length": 2048},
    "llama3.3-70b": {"train.max_length": 2048, "eval.timed": False, "eval.max_loaded": 4},
}
_DRAFT_LAYER_KEYS = {"draft.layers", "draft.num_layers"}


def register_schema() -> None:
    """Gives Hydra the `schema` and `methods` entries that conf/config.yaml lists in its defaults."""
    store = ConfigStore.instance()
    store.store(name="schema", node=full_schema())

    method_defaults = [f"method/{name}@{name}" for name in method_names()]
    store.store(name="methods", node={"defaults": method_defaults})


def compose_command(overrides: Sequence[str], own_files: OwnFiles = _NO_FILES) -> Command:
    """Returns the command that these `key=value` arguments make, with a checked config."""
    overrides = for_hydra(overrides)
    given = _keys_of_own_config(own_files) | _parse_overrides(overrides)
    composed = _compose(overrides, own_files)
    try:
        remembered = recall(composed.run_dir, composed.corpus.path)
        changed_locations = _changed_locations(composed, given, remembered.settings)
    except OmegaConfBaseException as error:  # from a ${...} in a path
        raise config_error(error) from error
    settings = remembered.settings

    if "preset" in given:
        preset = _read_preset(given["preset"], own_files)
    elif "target.model" in changed_locations:
        preset = None  # the remembered preset chose its draft model and its sizes for another target
    else:
        preset = remembered.preset

    if shipped := _as_first_used(preset, remembered.preset, own_files):
        preset = shipped
        settings = (shipped.settings or {}) | settings
    elif _name(preset) != _name(remembered.preset):
        new_settings = _settings_of(preset, own_files)
        settings = _without_presets(settings, _settings_of(remembered.preset, own_files), new_settings)
        changed_locations |= new_settings.keys() & LOCATION_KEYS
    elif preset and "preset" in given:
        edited = _edited_keys(remembered.preset, preset)
        settings = {key: value for key, value in settings.items() if key not in edited}
        changed_locations |= edited & set(LOCATION_KEYS)
    elif preset is None and not (composed.target.model or settings.get("target.model")):
        preset, target_settings = _default_target(composed, own_files)
        settings = settings | target_settings

    if preset and "preset" not in given:
        if _is_available(preset.name, own_files):
            composed = _compose([f"preset={preset.name}", *overrides], own_files)
        else:
            settings = (preset.settings or {}) | settings
        _warn_of_edits(preset, own_files)

    settings = settings | _cleared_data_source(composed, given)
    ignored = given.keys() | _stale_keys(changed_locations, given)
    config = _merge(composed, {key: value for key, value in settings.items() if not _is_among(key, ignored)})
    if config.plan.gpu and "plan.gpu_memory_gb" not in given and config.plan.gpu in GPU_MODELS:
        config.plan.gpu_memory_gb = GPU_MODELS[config.plan.gpu].memory_gb
    config.check()

    preset_keys = _settings_of(preset, own_files) if "preset" in given else {}
    return Command(config, preset, overrides, given_keys=frozenset({*given, *preset_keys}))


def _keys_of_own_config(own_files: OwnFiles) -> dict[str, str]:
    """Returns what `_parse_overrides` does for the keys of the user's config. Only the preset has its value."""
    if not own_files.config_file:
        return {}

    # The file may include others.
    preset = {"preset": own_files.preset} if own_files.preset else {}
    without_file = _flat_config([f"preset={name}" for name in preset.values()], OwnFiles(own_files.folder))
    included = [key for key, value in _flat_config([], own_files).items() if value != without_file.get(key)]
    return dict.fromkeys([*own_files.settings, *included], "") | preset


def _default_target(composed: DictConfig, own_files: OwnFiles) -> tuple[Preset | None, dict[str, Any]]:
    """Returns the preset and the settings of a command that names no target: a warm start's, or the quickstart's."""
    preset = _read_preset(_DEFAULT_PRESET, own_files)
    if not composed.train.warm_start:
        return preset, {}

    folder = locate(composed.train.warm_start, with_weights=False)
    target = read_manifest(folder)[0].target if (folder / MANIFEST).exists() else None
    if target is None or target.model == _settings_of(preset, own_files)["target.model"]:
        return preset, {}
    log.info("target.model is not set, so it is %s, which train.warm_start was trained for.", target.model)
    return None, {"target.model": target.model, "target.revision": target.revision}


def _parse_overrides(overrides: Sequence[str]) -> dict[str, str]:
    """Returns the text of each override's value, by its key without Hydra's + or ~."""
    given = {}
    for override in overrides:
        key, _, value = override.partition("=")
        given[key.lstrip("+~")] = value
    return given


def _is_among(key: str, keys: Collection[str]) -> bool:
    """A mapping such as `data.template_kwargs` is remembered entry by entry, and may be given whole."""
    return any(key == other or key.startswith(f"{other}.") for other in keys)


def _compose(overrides: Sequence[str], own_files: OwnFiles) -> DictConfig:
    """Has Hydra merge the defaults, the user's config and the overrides, inside `hydra.main` or outside it."""
    register_schema()
    config_name = own_files.register()
    overrides = list(overrides)
    if own_files.folder:
        overrides.append(f"hydra.searchpath=[{quote_for_hydra(escape_interpolation(f'file://{own_files.folder}'))}]")

    try:
        with _own_hydra():
            return compose(config_name, overrides)
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise config_error(error) from error


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Sets aside the Hydra that is running, which may be that of a program that calls `specalign.run`."""
    running = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(bundled("conf")), version_base=HYDRA_VERSION):
            yield
    finally:
        GlobalHydra.instance().hydra = running


def _changed_locations(composed: DictConfig, given: Collection[str], remembered: dict[str, Any]) -> set[str]:
    """Returns the keys by which the command line names another model or data set than the run remembers."""
    changed = set()
    for key in LOCATION_KEYS:
        if key in given and absolute_location(OmegaConf.select(composed, key)) != remembered.get(key):
            changed.add(key)
    return changed


def _name(preset: Preset | None) -> str | None:
    return preset.name if preset else None


def _as_first_used(preset: Preset | None, earlier: Preset | None, own_files: OwnFiles) -> Preset | None:
    """Returns the run's own version of a shipped preset, so that a later version does not outdate its drafters."""
    if earlier is None or _name(preset) != earlier.name or earlier.file or own_files.preset_file(earlier.name):
        return None
    if earlier.settings is None and earlier.name in _FIRST_PRESETS:
        return Preset(earlier.name, _settings_of(earlier, own_files) | _FIRST_PRESETS[earlier.name])
    return earlier if earlier.settings else None


def _is_available(preset_name: str, own_files: OwnFiles) -> bool:
    return bool(own_files.preset_file(preset_name) or OwnFiles(bundled("conf")).preset_file(preset_name))


def _read_preset(name: str, own_files: OwnFiles) -> Preset:
    folder_only = OwnFiles(own_files.folder)
    defaults = _flat_config([], folder_only)
    with_preset = _flat_config([f"preset={name}"], folder_only)
    settings = {key: value for key, value in with_preset.items() if value != defaults.get(key)}

    file = own_files.preset_file(name)
    return Preset(name, settings, str(file), checksum(file)) if file else Preset(name, settings)


def _settings_of(preset: Preset | None, own_files: OwnFiles) -> dict[str, Any]:
    """Returns the settings in which a preset differs from the defaults, by dotted key."""
    if preset and preset.settings is None and _is_available(preset.name, own_files):
        preset = _read_preset(preset.name, own_files)
    return (preset.settings or {}) if preset else {}


def _edited_keys(earlier: Preset | None, preset: Preset) -> set[str]:
    if earlier is None or earlier.settings is None:
        return set()
    before = earlier.settings
    now = harmless(preset).settings or {}
    return {key for key in before.keys() | now.keys() if before.get(key, MISSING) != now.get(key, MISSING)}


def _warn_of_edits(preset: Preset, own_files: OwnFiles) -> None:
    """Says if a remembered preset of the user's has changed, since the run's settings then win over it."""
    remedy = f"To apply the edit, give preset={preset.name} with its --config-dir."
    if own_files.preset_file(preset.name):
        if edited := _edited_keys(harmless(preset), _read_preset(preset.name, own_files)):
            log.warning("The preset has changed in %s, and the run keeps what it remembers. %s", sorted(edited), remedy)
    elif preset.file and Path(preset.file).is_file() and checksum(Path(preset.file)) != preset.checksum:
        log.warning("%s has changed, and the run uses it as it was. %s", preset.file, remedy)
    elif preset.settings is None and not _is_available(preset.name, own_files):
        log.warning("The run's preset %s is not found, so only the remembered settings apply.", preset.name)


def _flat_config(overrides: Sequence[str], own_files: OwnFiles) -> dict[str, Any]:
    return flatten(cast(dict, OmegaConf.to_container(_compose(overrides, own_files))))


def _without_presets(
    remembered: dict[str, Any], old_preset: dict[str, Any], new_preset: dict[str, Any]
) -> dict[str, Any]:
    """Drops the remembered settings that came from the old preset, and those that the new preset sets."""
    kept = {}
    for key, value in remembered.items():
        is_from_old_preset = key in old_preset and old_preset[key] == value
        if not is_from_old_preset and key not in new_preset:
            kept[key] = value
    return kept


def _stale_keys(changed_locations: Collection[str], given: Collection[str]) -> set[str]:
    """Returns the remembered keys that no longer apply.

    A revision, a subset or a choice of layers belongs to the model or the data set that it was given with.
    """
    stale = set()
    for key in changed_locations:
        section = key.partition(".")[0]
        stale |= {f"{section}.{option}" for option in ("revision", *FILE_OPTIONS)}

    if "draft.model" in changed_locations:
        stale |= _DRAFT_LAYER_KEYS | {"draft.quantise"}
    if _DRAFT_LAYER_KEYS.intersection(given):
        stale |= _DRAFT_LAYER_KEYS
    return stale


def _cleared_data_source(composed: DictConfig, given: Collection[str]) -> dict[str, Any]:
    """Returns the setting that clears `data.mix` if the command line gives `data.path`, or the other way round."""
    if "data.path" in given and "data.mix" not in given and composed.data.path:
        return {"data.mix": []}
    if "data.mix" in given and "data.path" not in given and composed.data.mix:
        return {"data.path": None}
    return {}


def _merge(composed: DictConfig, remembered: dict[str, Any]) -> Config:
    """Applies the remembered settings on top of Hydra's config, and converts the result to dataclasses."""
    try:
        # Merging into the schema again refuses the keys that a leading + has added.
        schema = OmegaConf.structured(full_schema())
        typed = OmegaConf.merge(schema, _as_plain_text(OmegaConf.to_container(composed, resolve=True)))

        for key, value in remembered.items():
            OmegaConf.update(typed, key, _as_plain_text(value))
        return cast(Config, OmegaConf.to_object(typed))
    except OmegaConfBaseException as error:
        raise config_error(error) from error


def _as_plain_text(value: Any) -> Any:
    """Escapes every string in a value that is remembered or already resolved, so that none is an interpolation."""
    if isinstance(value, dict):
        return {key: _as_plain_text(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_as_plain_text(member) for member in value]
    return escape_interpolation(value) if isinstance(value, str) else value
