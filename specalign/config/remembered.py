"""Reads and writes run.json, which holds the settings that a run folder remembers between commands."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from specalign.config.schema import Config
from specalign.data.manifest import CORPUS_MANIFEST, read_corpus_manifest
from specalign.drafters.registry import method_names
from specalign.engines.registry import OWN_DECODER
from specalign.utils.files import read_versioned, write_json
from specalign.utils.nested import flatten
from specalign.utils.paths import is_glob
from specalign.utils.serialization import from_json

RUN_FILE = "run.json"
FORMAT_VERSION = 1

# The keys whose value is a path or a Hub id.
LOCATION_KEYS = ("target.model", "draft.model", "data.path", "eval.path", "corpus.path")
# The keys of `data` and `eval` that say how to read the file at their `path`.
FILE_OPTIONS = ("subset", "split", "column", "encoding", "text_rows", "apply_template")

# Settings are chosen by the start of their dotted key.
_CORPUS_PREFIXES = ("target", "data", "generate")
_EVAL_FILE_KEYS = tuple(f"eval.{key}" for key in ("path", *FILE_OPTIONS))
_RUN_PREFIXES = (*_CORPUS_PREFIXES, "serve", "draft", "corpus", *_EVAL_FILE_KEYS)
# A run folder may come from someone else. Only the command line can allow a model's code to run, or an API key to be
# sent to a server. For the same reasons, the section `vllm` is not among the prefixes above.
_NEVER_REMEMBERED = ("target.trust_remote_code", "generate.server.", "eval.server.")
_PRESET_PREFIXES = ("methods", "train.", "eval.", "plan.")
_HARDWARE_KEYS = (
    "target.engine",
    "target.device",
    "target.dtype",
    "target.linear_kernel",
    "target.layer_kernel",
    "target.shard",
)


@dataclass(frozen=True)
class Preset:
    """Records a preset as it was when a command named it."""

    name: str
    # Those that differ from the defaults, by dotted key. It is None in a run of an earlier release.
    settings: dict[str, Any] | None = None
    file: str | None = None  # of a preset that specalign does not ship
    checksum: int | None = None  # of that file


@dataclass(frozen=True)
class RememberedSettings:
    """Holds the contents of run.json. The file stores the preset's name as one more key of `settings`."""

    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    preset: Preset | None = None


def read_run_file(path: Path) -> RememberedSettings:
    stored = read_versioned(path, FORMAT_VERSION)
    settings = stored.get("settings", {})

    preset = None
    if name := settings.pop("preset", None):
        preset = harmless(from_json(Preset, (stored.get("preset") or {}) | {"name": name}, path))
    return RememberedSettings(_rememberable(settings), preset)


def write_run_file(path: Path, remembered: RememberedSettings) -> None:
    preset = remembered.preset
    settings = remembered.settings | {"preset": preset.name if preset else None}
    content = {"preset": asdict(harmless(preset))} if preset else {}
    write_json(path, {"format_version": FORMAT_VERSION, "settings": settings} | content)


def harmless(preset: Preset) -> Preset:
    """Keeps only the settings that a run folder may give to a later command."""
    if preset.settings is None:
        return preset
    allowed = (*_RUN_PREFIXES, *_PRESET_PREFIXES, *(f"{method}." for method in method_names()))
    settings = _rememberable(preset.settings)
    return replace(preset, settings={key: value for key, value in settings.items() if key.startswith(allowed)})


def recall(run_dir: str, corpus_path: str | None) -> RememberedSettings:
    """Returns the settings of earlier commands on this run. A new run on a shared corpus gets those of the corpus."""
    run_file = _run_file(run_dir)
    if run_file.exists():
        remembered = read_run_file(run_file)
        # A run from before this key existed keeps its engine, even if its preset now names another.
        remembered.settings.setdefault("target.engine", "transformers")
        return remembered

    corpus = corpus_folder(run_dir, corpus_path)
    if (corpus / CORPUS_MANIFEST).exists():
        return RememberedSettings(_rememberable(read_corpus_manifest(corpus).settings))
    return RememberedSettings()


def remember(config: Config, preset: Preset | None) -> None:
    """Stores this command's models, data and generation settings, so that later commands need not repeat them."""
    run_file = _run_file(config.run_dir)
    earlier = read_run_file(run_file) if run_file.exists() else RememberedSettings()
    settings = _flat_settings(config, _RUN_PREFIXES)

    # The run keeps its seed when one drafter or one evaluation is given another.
    if config.stage_spec.sets_run_seed:
        settings["seed"] = config.seed
    else:
        settings["seed"] = earlier.settings.get("seed", config.seed)

    # serve=specalign lifts an engine's limits for one command, and should not lift them for the whole run.
    if config.serve == OWN_DECODER and not config.stage_spec.is_whole_run:
        settings["serve"] = earlier.settings.get("serve", OWN_DECODER)

    write_run_file(run_file, RememberedSettings(settings, preset))


def corpus_settings(config: Config) -> dict[str, Any]:
    """Returns the settings that a corpus's manifest stores. Those of the hardware are left out: a corpus may move."""
    settings = _flat_settings(config, _CORPUS_PREFIXES)
    portable = {key: value for key, value in settings.items() if key not in _HARDWARE_KEYS}
    return portable | {"seed": config.seed}


def corpus_folder(run_dir: str, corpus_path: str | None) -> Path:
    if corpus_path:
        return Path(corpus_path).expanduser()
    return Path(run_dir).expanduser() / "corpus"


def absolute_location(location: str | None) -> str | None:
    """Makes a local path absolute, since a later command may start in another folder. A Hub id stays as it is."""
    if not location:
        return location
    path = Path(location).expanduser()
    is_local = path.exists() or is_glob(location)
    return str(path.resolve()) if is_local else location


def _run_file(run_dir: str) -> Path:
    return Path(run_dir).expanduser() / RUN_FILE


def _rememberable(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.startswith(_NEVER_REMEMBERED)}


def _flat_settings(config: Config, prefixes: tuple[str, ...]) -> dict[str, Any]:
    """Returns the settings whose dotted keys have one of these prefixes, with local paths made absolute."""
    every_setting = _rememberable(flatten(asdict(config)))
    settings = {key: value for key, value in every_setting.items() if key.startswith(prefixes)}

    # The corpus is always local, even where its folder does not exist yet.
    if config.corpus.path and "corpus.path" in settings:
        settings["corpus.path"] = str(Path(config.corpus.path).expanduser().resolve())
    for part in settings.get("data.mix", ()):
        part["path"] = absolute_location(str(part["path"]))
    for key in settings.keys() & LOCATION_KEYS:
        settings[key] = absolute_location(settings[key])
    return settings
