"""Gives Hydra the user's own YAML files: a config from --config-name, and presets from --config-dir."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from yaml import YAMLError

from specalign.utils.errors import UserError, require
from specalign.utils.nested import flatten
from specalign.utils.paths import bundled

DEFAULTS_NAME = "config"  # of the file in conf/
_STORED_NAME = "own_config"


@dataclass(frozen=True)
class OwnFiles:
    """Names the user's folder of YAML files, and the one among them that is the config."""

    folder: Path | None = None
    config_file: Path | None = None

    @classmethod
    def find(cls, folder: str | Path | None, name: str | Path | None) -> "OwnFiles":
        """Finds the config `name` in the folder, or from the working directory if there is no folder."""
        root = Path(folder or ".").expanduser().resolve()
        require(root.is_dir(), f"The config folder {folder} does not exist.")
        if root == bundled("conf") and name in (None, DEFAULTS_NAME):
            return cls()
        if name is None:
            return cls(root if folder else None)

        path = root / Path(name).expanduser()
        files = [file for file in (path, path.with_name(f"{path.name}.yaml")) if file.is_file()]
        if not files and name == DEFAULTS_NAME:
            return cls(root if folder else None)
        require(files, f"There is no config {path}.yaml. Give its folder as --config-dir.")
        return cls(root if folder else files[0].parent, files[0])

    @classmethod
    def from_arguments(cls, arguments: Sequence[str]) -> tuple["OwnFiles", list[str]]:
        """Reads Hydra's flags for other files, and returns the remaining arguments too."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--config-dir", "-cd")
        parser.add_argument("--config-path", "-cp")
        parser.add_argument("--config-name", "-cn")
        parser.add_argument("--cfg", "-c")  # or -c would be taken for the start of the flags above
        flags, remaining = parser.parse_known_args(arguments)

        name = flags.config_name or (DEFAULTS_NAME if flags.config_path else None)
        shown = ["--cfg", flags.cfg] if flags.cfg else []
        return cls.find(flags.config_dir or flags.config_path, name), [*remaining, *shown]

    @property
    def settings(self) -> dict[str, Any]:
        """What the config file itself sets, by dotted key."""
        return flatten({key: value for key, value in self._content.items() if key not in ("defaults", "preset")})

    @property
    def preset(self) -> str | None:
        """The preset that the config file names, as a key or in its defaults list."""
        listed = [next(iter(entry.values())) for entry in self._content.get("defaults", []) if _is_preset(entry)]
        return self._content.get("preset") or next(iter(listed), None)

    def preset_file(self, name: str) -> Path | None:
        path = self.folder / "preset" / f"{name}.yaml" if self.folder else None
        return path if path and path.is_file() else None

    def register(self) -> str:
        """Returns the name of the config for Hydra to compose. The user's always builds on specalign's defaults."""
        if not self.config_file:
            return DEFAULTS_NAME

        entries = [
            entry
            for entry in self._content.get("defaults", [])
            if entry not in (DEFAULTS_NAME, f"/{DEFAULTS_NAME}", "_self_") and not _is_preset(entry)
        ]
        if self.preset:
            entries.append({"override preset": self.preset})
        # Hydra wants the overrides last.
        overrides = [
            entry for entry in entries if isinstance(entry, dict) and next(iter(entry)).startswith("override ")
        ]
        defaults = [DEFAULTS_NAME, *(entry for entry in entries if entry not in overrides), "_self_", *overrides]

        node = {key: value for key, value in self._content.items() if key != "preset"} | {"defaults": defaults}
        ConfigStore.instance().store(name=_STORED_NAME, node=node)
        return _STORED_NAME

    @cached_property
    def _content(self) -> dict[str, Any]:
        if not self.config_file:
            return {}
        try:
            content: Any = OmegaConf.to_container(OmegaConf.load(self.config_file))
        except (YAMLError, OSError, ValueError) as error:
            raise UserError(f"Cannot read {self.config_file}: {' '.join(str(error).split())}") from error

        require(
            isinstance(content, dict) and isinstance(content.get("defaults", []), list),
            f"{self.config_file} must hold settings, such as `target: {{model: ORG/BIG}}`.",
        )
        return content


def _is_preset(entry: Any) -> bool:
    return isinstance(entry, dict) and any(key.split()[-1].lstrip("/") == "preset" for key in entry)
