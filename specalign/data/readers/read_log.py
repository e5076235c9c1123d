"""Counts the rows of a data set that were skipped, or kept with a warning, and reports them."""

import logging
from collections import defaultdict

from specalign.data.manifest import ReadSummary, RowRemark
from specalign.utils.errors import require

log = logging.getLogger(__name__)

_MIN_SKIPS_ALLOWED = 10  # so that a few bad rows do not stop a small file, unless `max_skipped` is 0
_GIVE_UP_AFTER_ROWS = 1000  # reading stops early if none of this many first rows is usable
_MAX_REASONS_SHOWN = 20
_MAX_PLACES_SHOWN = 5  # for each reason, in a message
_MAX_PLACES_STORED = 1000  # for each reason, in the manifest


class _Places:
    """Counts the rows that one reason applies to, and keeps the places of the first."""

    def __init__(self) -> None:
        self.count = 0
        self.first: list[str] = []
        self._last: str | None = None

    def add(self, place: str) -> None:
        # The turns of one row come one after another, and count once.
        if place == self._last:
            return
        self._last = place
        self.count += 1
        if len(self.first) < _MAX_PLACES_STORED:
            self.first.append(place)


_PlacesByReason = dict[str, _Places]


class ReadLog:
    """Collects the problems met while reading. A reason is text for people, and a place is such as "line 12"."""

    def __init__(self, name: str, section: str, max_skipped: float) -> None:
        self._name = name
        self._section = section
        self._max_skipped = max_skipped
        self.num_rows = 0  # the reader adds to it
        self._skipped: _PlacesByReason = defaultdict(_Places)
        self._warned: _PlacesByReason = defaultdict(_Places)
        self._skipped_places: set[str] = set()  # the turns of one row may be skipped for different reasons

    def skip(self, place: str, reason: str) -> None:
        """Records a row that cannot be used. Raises `UserError` if the data starts with nothing but such rows."""
        self._skipped[reason].add(place)
        self._skipped_places.add(place)
        if self.num_rows == _GIVE_UP_AFTER_ROWS:
            require(
                len(self._skipped_places) < _GIVE_UP_AFTER_ROWS,
                f"{self._name} starts with no usable row.{_describe(self._skipped)}",
            )

    def warn(self, place: str, reason: str) -> None:
        """Records a row that is kept, but may not be read as the user meant."""
        self._warned[reason].add(place)

    def close(self, num_kept: int) -> None:
        """Logs what was recorded. Raises `UserError` if no row is left, or too many were skipped."""
        num_skipped = len(self._skipped_places)
        reasons = _describe(self._skipped)
        require(self.num_rows, f"{self._name} is empty.")
        require(num_kept, f"{self._name} has no usable prompt.{reasons}")

        num_allowed = self._max_skipped * self.num_rows
        if num_allowed:
            num_allowed = max(num_allowed, _MIN_SKIPS_ALLOWED)
        require(
            num_skipped <= num_allowed,
            f"{num_skipped} of the {self.num_rows} rows of {self._name} cannot be used:{reasons}\n"
            f"Mend them, or raise {self._section}.max_skipped (now {self._max_skipped:g}) to go on without them.",
        )

        if num_skipped:
            log.warning("Skipped %d of the %d rows of %s:%s", num_skipped, self.num_rows, self._name, reasons)
        if self._warned:
            log.warning("Kept, but worth knowing, in %s:%s", self._name, _describe(self._warned))

    def summary(self) -> ReadSummary:
        """Returns what was recorded, for the corpus's manifest."""
        return ReadSummary(rows=self.num_rows, skipped=_to_remarks(self._skipped), noted=_to_remarks(self._warned))


def _to_remarks(places_by_reason: _PlacesByReason) -> list[RowRemark]:
    return [RowRemark(reason, places.count, places.first) for reason, places in places_by_reason.items()]


def _describe(places_by_reason: _PlacesByReason) -> str:
    """Returns an indented line for each reason, the commonest first, to follow a colon."""
    reasons = sorted(places_by_reason, key=lambda reason: -places_by_reason[reason].count)

    lines = []
    for reason in reasons[:_MAX_REASONS_SHOWN]:
        places = places_by_reason[reason]
        shown = ", ".join(places.first[:_MAX_PLACES_SHOWN])
        if places.count > _MAX_PLACES_SHOWN:
            shown += ", ..."
        lines.append(f"{places.count} x {reason} ({shown})")
    if len(reasons) > _MAX_REASONS_SHOWN:
        lines.append("...")
    return "".join(f"\n  {line}" for line in lines)
