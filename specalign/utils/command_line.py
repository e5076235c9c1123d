"""Writes a specalign command as a user would type it."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

# Values that Hydra reads back as the same string without quotes: words and simple paths, but not numbers or keywords.
_PLAIN_VALUE = re.compile(r"(?!(null|true|false|inf|nan)$)([a-z_/]|\.+/)[\w./-]*", re.ASCII | re.IGNORECASE)


def command_line(run_dir: Path, overrides: Sequence[str]) -> str:
    """Returns the command for a run folder and further `key=value` arguments, quoted for a shell."""
    return shlex.join(
        ["python", "-m", "specalign", f"run_dir={quote_for_hydra(escape_interpolation(str(run_dir)))}", *overrides]
    )


def escape_interpolation(text: str) -> str:
    """Keeps OmegaConf from resolving a ${...} in the text. Backslashes count as escapes only before one."""
    return re.sub(r"(\\*)\$\{", lambda match: 2 * match[1] + "\\${", text)


def quote_for_hydra(value: str) -> str:
    """Quotes a string for Hydra's override grammar, which parses what is left after the shell's quotes are removed."""
    if _PLAIN_VALUE.fullmatch(value):
        return value
    # Hydra treats backslashes as escapes only before a quote, which includes the closing one.
    escaped = re.sub(r'\\+(?="|$)', lambda backslashes: 2 * backslashes[0], value).replace('"', '\\"')
    return f'"{escaped}"'
