"""A row as its file holds it, and the account of those that were not used."""

import logging
from collections import defaultdict
from typing import Any, NamedTuple

from specalign.data.manifest import ReadSummary, RowRemark
from specalign.utils.errors import require

log = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 16 << 20  # about four million tokens
MAX_DEPTH = 64

_ALWAYS_FORGIVEN, _HOPELESS = 10, 1000
_NUM_SHOWN, _NUM_LISTED = 5, 1000


class Record(NamedTuple):
    place: str  # such as "line 12"
    value: Any
    fault: str | None = None  # why it could not be read


class ReadLog:
    def __init__(self, name: str, section: str, max_skipped: float) -> None:
        self._name, self._section, self._max_skipped = name, section, max_skipped
        self.num_rows = 0
        # By reason, the places of the rows; a dict, so that a row with several turns counts once.
        self._skipped: dict[str, dict[str, None]] = defaultdict(dict)
        self._noted: dict[str, dict[str, None]] = defaultdict(dict)

    def skip(self, place: str, reason: str) -> None:
        self._skipped[reason][place] = None
        if self.num_rows == _HOPELESS:
            require(self._num_skipped < _HOPELESS, f"{self._name} starts with no usable row.{_lines(self._skipped)}")

    def note(self, place: str, remark: str) -> None:
        self._noted[remark][place] = None

    @property
    def _num_skipped(self) -> int:
        return len({place for places in self._skipped.values() for place in places})

    def close(self, num_kept: int) -> None:
        """Says what happened, and stops the run if too much was skipped."""
        num_skipped, reasons = self._num_skipped, _lines(self._skipped)
        require(self.num_rows, f"{self._name} is empty.")
        require(num_kept, f"{self._name} has no usable prompt.{reasons}")
        allowed = self._max_skipped * self.num_rows
        require(
            num_skipped <= (max(allowed, _ALWAYS_FORGIVEN) if allowed else 0),
            f"{num_skipped} of the {self.num_rows} rows of {self._name} cannot be used:{reasons}\n"
            f"Mend them, or raise {self._section}.max_skipped (now {self._max_skipped:g}) to go on without them.",
        )
        if num_skipped:
            log.warning("Skipped %d of the %d rows of %s:%s", num_skipped, self.num_rows, self._name, reasons)
        if self._noted:
            log.warning("Kept, but worth knowing, in %s:%s", self._name, _lines(self._noted))

    def summary(self) -> ReadSummary:
        def listed(entries: dict[str, dict[str, None]]) -> list[RowRemark]:
            return [
                RowRemark(reason, count=len(places), places=list(places)[:_NUM_LISTED])
                for reason, places in entries.items()
            ]

        return ReadSummary(rows=self.num_rows, skipped=listed(self._skipped), noted=listed(self._noted))


def _lines(entries: dict[str, dict[str, None]]) -> str:
    commonest = sorted(entries.items(), key=lambda entry: -len(entry[1]))
    lines = [
        f"{len(places)} x {reason} ({', '.join(list(places)[:_NUM_SHOWN])}{', ...' * (len(places) > _NUM_SHOWN)})"
        for reason, places in commonest[:20]
    ]
    return "".join(f"\n  {line}" for line in lines + ["..."] * (len(commonest) > 20))
