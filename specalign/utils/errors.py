"""Defines the error for a user's mistake, and the checks that raise it."""

from collections.abc import Iterable

LOST_RANK = "Another rank has stopped, and its log says why. The same command resumes."

# The most characters of a library's error that one of our messages quotes.
_MAX_QUOTED_CHARACTERS = 400

# The ways in which PyTorch and the operating system say that an allocation failed, in lower case.
_OUT_OF_MEMORY_PHRASES = ("out of memory", "can't allocate memory", "cannot allocate memory", "not enough memory")


class UserError(ValueError):
    """Reports bad input. The message names the cause and the remedy; the command line shows it without a traceback."""


def require(condition: object, message: str) -> None:
    """Raises `UserError` with this message unless the condition holds."""
    if not condition:
        raise UserError(message)


def require_choice(key: str, value: object, choices: Iterable[str]) -> None:
    """Raises `UserError` unless the value of the config key `key` is one of the choices."""
    allowed = list(choices)
    require(value in allowed, f"{key}={value} is not available. Choose one of: {', '.join(allowed)}.")


def require_positive(section: str, settings: object, *keys: str) -> None:
    """Raises `UserError` unless each of these attributes of `settings` is None, or is finite and above zero."""
    for key in keys:
        value = getattr(settings, key)
        if value is None:
            continue
        require(value > 0, f"{section}.{key} must be above 0, not {value}.")
        require(value != float("inf"), f"{section}.{key} must be finite.")


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, or its type if it has no message, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0][:_MAX_QUOTED_CHARACTERS]


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an allocation failed. The message is read too, since on a CPU PyTorch raises a RuntimeError."""
    if isinstance(error, MemoryError):
        return True
    message = str(error).lower()
    return any(phrase in message for phrase in _OUT_OF_MEMORY_PHRASES)
