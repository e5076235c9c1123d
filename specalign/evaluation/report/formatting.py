"""Formats single figures, for the terminal, the web page and an export's model card."""

from specalign.engines.registry import ENGINES, OWN_DECODER
from specalign.evaluation.results import DrafterId


def decoder_name(backend: str) -> str:
    """Returns the name, for people, of a result's `backend`."""
    return "specalign's decoder" if backend == OWN_DECODER else ENGINES[backend].title


def number(value: float | None, spec: str = ".2f") -> str:
    """Formats a figure, with a dash for one that was not measured."""
    return "-" if value is None else format(value, spec)


def with_interval(result: DrafterId, figure: str, spec: str = ".2f") -> str:
    """Formats the named figure of a result as "1.50 [1.25, 1.75]". Plain decoding's is shown without its interval."""
    text = number(getattr(result, figure), spec)
    interval = getattr(result, f"{figure}_interval")
    if result.is_plain or not interval:
        return text
    low, high = interval
    return f"{text} [{low:{spec}}, {high:{spec}}]"
