"""Finds the keys that a sweep varies, so that each of its drafters gets a name of its own."""

import re
from collections.abc import Collection, Sequence

from specalign.cli.arguments import parse_override
from specalign.cli.own_files import OwnFiles

_PARAMS = "hydra.sweeper.params."
_INTERPOLATION = re.compile(r"(?<!\\)\$\{")


def is_sweep(arguments: Sequence[str], own_files: OwnFiles) -> bool:
    has_flag = not {"-m", "--multirun", "hydra.mode=MULTIRUN"}.isdisjoint(arguments)
    return has_flag or own_files.settings.get("hydra.mode") == "MULTIRUN"


def swept_keys(arguments: Sequence[str], own_files: OwnFiles) -> list[str]:
    """Returns the keys that have several values, on the command line or among the sweeper's `params`."""
    keys = [key.removeprefix(_PARAMS) for key in own_files.settings if key.startswith(_PARAMS)]
    for override in filter(None, map(parse_override, arguments)):
        if override.is_sweep_override():
            keys.append(override.key_or_group)
    return list(dict.fromkeys(keys))


def naming_override(swept: Collection[str], arguments: Sequence[str], own_files: OwnFiles) -> list[str]:
    """Returns the `name_by` argument for a sweep, or nothing if its jobs have folders or names of their own."""
    given = own_files.settings | dict(argument.lstrip("+").partition("=")[::2] for argument in arguments)
    has_own_folders = "run_dir" in swept or _INTERPOLATION.search(str(given.get("run_dir")))
    # A key such as `preset` chooses a file, and is no setting.
    keys = [key for key in swept if key == "seed" or ("." in key and not key.startswith("hydra"))]
    if has_own_folders or "name_by" in given or not keys:
        return []
    return [f"name_by=[{','.join(keys)}]"]
