"""The error that stands for a user's mistake."""

from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line shows it without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_choice(key: str, value: object, choices: Iterable[str]) -> None:
    allowed = list(choices)
    require(value in allowed, f"{key}={value} is not available. Choose one of: {', '.join(allowed)}.")


def require_positive(section: str, settings: object, *keys: str) -> None:
    """Each named setting must be finite and above zero, or unset."""
    for key in keys:
        value = getattr(settings, key)
        require(value is None or value > 0, f"{section}.{key} must be above 0, not {value}.")
        require(value != float("inf"), f"{section}.{key} must be finite.")


def first_line(error: BaseException) -> str:
    """The first line of a library's error, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch raises plain RuntimeErrors for it on a CPU."""
    signs = ("out of memory", "can't allocate memory", "cannot allocate memory", "not enough memory")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)
