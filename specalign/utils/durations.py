"""Reads and writes durations such as 90s, 45m and 1h30m."""

import re

from specalign.utils.errors import require

_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"(\d+(?:\.\d+)?)([smhd])"


def parse_duration(key: str, text: str) -> float:
    """Returns the seconds. `key` names the setting in the error."""
    seconds = sum(float(number) * _SECONDS_BY_UNIT[unit] for number, unit in re.findall(_PART, text))
    require(
        re.fullmatch(f"({_PART})+", text) and seconds > 0,
        f"{key}={text} is no duration. Give a number with its unit, such as 90s, 45m, 6h or 1h30m.",
    )
    return seconds


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:,.1f} h"
