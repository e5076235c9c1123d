"""Builds a command's config from four sources, of which the later wins.

They are the defaults in conf/, a preset, the settings that the run folder remembers, and the command line.
"""

from collections.abc import Collection, Sequence
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from specalign.cli.arguments import for_hydra
from specalign.cli.errors import config_error
from specalign.config.remembered import FILE_OPTIONS, LOCATION_KEYS, absolute_location, recall
from specalign.config.schema import Config, full_schema
from specalign.drafters.registry import method_names
from specalign.utils.command_line import escape_interpolation
from specalign.utils.nested import flatten
from specalign.utils.paths import bundled

HYDRA_VERSION = "1.3"
_DEFAULT_PRESET = "quickstart"  # applies when nothing names a target
_DRAFT_LAYER_KEYS = {"draft.layers", "draft.num_layers"}


def register_schema() -> None:
    """Gives Hydra the `schema` and `methods` entries that conf/config.yaml lists in its defaults."""
    store = ConfigStore.instance()
    store.store(name="schema", node=full_schema())

    method_defaults = [f"method/{name}@{name}" for name in method_names()]
    store.store(name="methods", node={"defaults": method_defaults})


def build_config(overrides: Sequence[str]) -> tuple[Config, str | None]:
    """Returns the checked config for these `key=value` arguments, and the name of the preset that it builds on."""
    overrides = for_hydra(overrides)
    given = _parse_overrides(overrides)
    composed = _compose(overrides)
    try:
        remembered = recall(composed.run_dir, composed.corpus.path)
        changed_locations = _changed_locations(composed, given, remembered.settings)
    except OmegaConfBaseException as error:  # from a ${...} in a path
        raise config_error(error) from error
    settings = remembered.settings

    if "preset" in given:
        preset = given["preset"]
    elif "target.model" in changed_locations:
        preset = None  # the remembered preset chose its draft model and its sizes for another target
    else:
        preset = remembered.preset

    if preset != remembered.preset:
        old_preset_settings = _preset_settings(remembered.preset)
        new_preset_settings = _preset_settings(preset)
        settings = _without_presets(settings, old_preset_settings, new_preset_settings)
        changed_locations |= new_preset_settings.keys() & LOCATION_KEYS
    elif preset is None and not (composed.target.model or settings.get("target.model")):
        preset = _DEFAULT_PRESET

    if preset and "preset" not in given:
        composed = _compose([f"preset={preset}", *overrides])

    settings = settings | _cleared_data_source(composed, given)
    ignored = given.keys() | _stale_keys(changed_locations, given)
    config = _merge(composed, {key: value for key, value in settings.items() if not _is_among(key, ignored)})
    config.check()
    return config, preset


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


def _compose(overrides: Sequence[str]) -> DictConfig:
    """Has Hydra merge the defaults and the overrides. It works inside `hydra.main` and outside it."""
    register_schema()
    try:
        if GlobalHydra.instance().is_initialized():
            return compose("config", list(overrides))
        with initialize_config_dir(str(bundled("conf")), version_base=HYDRA_VERSION):
            return compose("config", list(overrides))
    except (HydraException, OmegaConfBaseException) as error:
        raise config_error(error) from error


def _changed_locations(composed: DictConfig, given: Collection[str], remembered: dict[str, Any]) -> set[str]:
    """Returns the keys by which the command line names another model or data set than the run remembers."""
    changed = set()
    for key in LOCATION_KEYS:
        if key in given and absolute_location(OmegaConf.select(composed, key)) != remembered.get(key):
            changed.add(key)
    return changed


def _preset_settings(preset: str | None) -> dict[str, Any]:
    """Returns the settings in which a preset differs from the defaults, by dotted key."""
    if preset is None:
        return {}
    defaults = _flat_config([])
    with_preset = _flat_config([f"preset={preset}"])
    return {key: value for key, value in with_preset.items() if value != defaults.get(key)}


def _flat_config(overrides: Sequence[str]) -> dict[str, Any]:
    return flatten(cast(dict, OmegaConf.to_container(_compose(overrides))))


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
