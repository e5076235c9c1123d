"""The settings that a run folder remembers between commands."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from specalign.config.schema import Config
from specalign.data.manifest import CORPUS_MANIFEST, CORPUS_VERSION
from specalign.engines.registry import OWN_DECODER
from specalign.utils.files import is_glob, read_versioned, write_json
from specalign.utils.nested import flatten

FORMAT_VERSION = 1
RUN_FILE = "run.json"
_CORPUS_SECTIONS = ("target", "data", "generate")
FILE_DETAILS = ("subset", "split", "column", "encoding", "text_rows")
_ALSO_REMEMBERED = ("serve", "draft", "corpus", *(f"eval.{key}" for key in ("path", *FILE_DETAILS)))
# A folder may be someone else's. Only the command line can consent to running a model's code, or to sending a key.
_NEVER_REMEMBERED = ("target.trust_remote_code", "generate.server.")
LOCATION_KEYS = ("target.model", "draft.model", "data.path", "eval.path", "corpus.path")


def corpus_folder(run_dir: str, corpus_path: str | None) -> Path:
    return Path(corpus_path).expanduser() if corpus_path else Path(run_dir).expanduser() / "corpus"


def recall(run_dir: str, corpus_path: str | None) -> dict[str, Any]:
    """What earlier commands on this run said or, for a new run on a shared corpus, what made that corpus."""
    run_file = Path(run_dir).expanduser() / RUN_FILE
    manifest = corpus_folder(run_dir, corpus_path) / CORPUS_MANIFEST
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
    if config.serve == OWN_DECODER and config.stage != "all":
        settings["serve"] = earlier.get("serve", OWN_DECODER)
    settings |= {"seed": seed, "preset": preset}
    write_json(path, {"format_version": FORMAT_VERSION, "settings": settings})


def _flat_settings(config: Config, prefixes: tuple[str, ...]) -> dict[str, Any]:
    flat = {key: value for key, value in flatten(asdict(config)).items() if key.startswith(prefixes)}
    flat = {key: value for key, value in flat.items() if not key.startswith(_NEVER_REMEMBERED)}
    if config.corpus.path and "corpus.path" in flat:
        flat["corpus.path"] = str(Path(config.corpus.path).expanduser().resolve())
    if "data.mix" in flat:
        flat["data.mix"] = [part | {"path": absolute_location(str(part["path"]))} for part in flat["data.mix"]]
    return {key: absolute_location(value) if key in LOCATION_KEYS else value for key, value in flat.items()}


def absolute_location(location: str | None) -> str | None:
    """A later command may start in another folder. Hub ids stay as they are."""
    path = Path(location or "").expanduser()
    return str(path.resolve()) if location and (path.exists() or is_glob(location)) else location
