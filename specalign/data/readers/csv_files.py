"""Finds the header of a CSV or TSV file, and reads its rows. Every cell stays text."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from specalign.data.readers.columns import RECOGNISED, normalise_name
from specalign.data.readers.records import MAX_ROW_CHARACTERS, Record
from specalign.utils.errors import require

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # a character that text lacks: in a single column, a comma is part of the prompt
_CLOSING_FENCE = "```"  # after a table that was pasted from a chat
_NUM_SAMPLE_ROWS = 30  # the header must be among this many first rows
_MAX_NAME_LENGTH = 200  # a longer cell is not normalised to see whether it is a column's name


@dataclass(frozen=True)
class Header:
    """Describes the columns of a table."""

    separator: str
    names: list[str]
    last_line: int  # the rows start after it; 0 if the file has no header

    def __str__(self) -> str:
        layout = "one column" if self.separator == _NO_SEPARATOR else f"columns separated by {self.separator!r}"
        header = f"its header on line {self.last_line}" if self.last_line else "no header"
        return f"a table with {layout} and {header}"


@dataclass(frozen=True)
class _SampleRow:
    """Holds one of the first rows, split by a separator that is being tried."""

    last_line: int
    cells: list[str]

    @property
    def num_filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class _Layout(NamedTuple):
    """Says how the rows split into columns."""

    separator: str
    num_columns: int


def find_header(head: str, column: str | None, is_named_as_table: bool) -> Header | None:
    """Finds the row that names the prompts' column, in the first characters of a file.

    `column` is that column's name or, for a file with no header, its number from 1. If it is None, any recognised name
    will do.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))

    layout = _likeliest_layout(head)
    column_numbers = [str(number) for number in range(1, layout.num_columns + 1)]
    if column in column_numbers:
        return Header(layout.separator, column_numbers, last_line=0)

    wanted_names = {normalise_name(column)} if column else RECOGNISED
    headers_by_score = {}
    for separator in _SEPARATORS:
        rows = _sample_rows(head, separator)
        for index, row in enumerate(rows):
            if _could_be_header(rows, index, wanted_names, separator, is_named_as_table):
                # A title may itself be a word such as "Prompts", so the fullest row wins, and then the earliest.
                score = (row.num_filled, -row.last_line, len(row.cells))
                used_separator = separator if len(row.cells) > 1 else _NO_SEPARATOR
                headers_by_score[score] = Header(used_separator, row.cells, row.last_line)
    return headers_by_score[max(headers_by_score)] if headers_by_score else None


def _could_be_header(
    rows: list[_SampleRow], index: int, wanted_names: Set[str], separator: str, is_named_as_table: bool
) -> bool:
    """Returns whether `rows[index]` names a wanted column, with only titles above it and a table below it."""
    row = rows[index]
    if wanted_names.isdisjoint(map(normalise_name, row.cells)):
        return False

    # A title fills one cell, or fewer cells than the header below it.
    most_filled_above = max((above.num_filled for above in rows[:index]), default=0)
    if most_filled_above >= max(row.num_filled, 2):
        return False

    rows_below_fit = [len(below.cells) == len(row.cells) or len(row.cells) == 1 for below in rows[index + 1 :]]
    if is_named_as_table:
        return index == 0 or 2 * sum(rows_below_fit) > len(rows_below_fit)

    # In any other file, a line that merely holds a word such as "question" is a prompt, so the test is stricter.
    if not rows_below_fit or not all(rows_below_fit):
        return False
    return index == 0 or (separator == "\t" and row.num_filled > 1)


def _sample_rows(head: str, separator: str) -> list[_SampleRow]:
    """Parses the first rows that are not blank, and stops at one that is not valid CSV."""
    reader = csv.reader(io.StringIO(head), delimiter=separator, skipinitialspace=True)
    non_blank = (cells for cells in reader if "".join(cells).strip())

    rows = []
    with suppress(csv.Error):
        for cells in itertools.islice(non_blank, _NUM_SAMPLE_ROWS):
            rows.append(_SampleRow(reader.line_num, cells))
    return rows


def _likeliest_layout(head: str) -> _Layout:
    """Chooses the separator that gives the narrowest of the first rows the most cells."""
    layouts = []
    for separator in _SEPARATORS:
        num_columns = min((len(row.cells) for row in _sample_rows(head, separator)), default=1)
        layouts.append(_Layout(separator, num_columns))

    widest = max(layouts, key=lambda layout: layout.num_columns)
    return widest if widest.num_columns > 1 else _Layout(_NO_SEPARATOR, widest.num_columns)


def first_row(head: str) -> list[str]:
    """Returns the cells of the first row, to show in an error message."""
    rows = _sample_rows(head, _likeliest_layout(head).separator)
    return rows[0].cells if rows else []


def table_records(lines: Iterable[str], header: Header, file_name: str) -> Iterator[Record]:
    """Yields each row below the header, as a dict by normalised column name."""
    names = [normalise_name(name) for name in header.names]
    repeated = sorted(name for name, count in Counter(names).items() if count > 1 and name in RECOGNISED)
    require(not repeated, f"{file_name} has two columns named {', '.join(repeated)}. Rename one.")

    body = itertools.islice(lines, header.last_line, None)
    for line_number, cells in _parse_rows(body, header, file_name):
        place = f"line {line_number}"
        if cells is None:
            yield Record(place, parse_error="its quotes are not as CSV needs them")
            continue

        texts = [_strip_cell(cell) for cell in cells]
        if any(texts[len(names) :]):
            yield Record(place, parse_error=f"more cells than the header; is a {header.separator!r} unquoted?")
        elif any(texts) and texts != [_CLOSING_FENCE] and not _repeats_header(texts, names):
            yield Record(place, {name: text for name, text in zip(names, texts, strict=False) if name})


def _strip_cell(cell: str) -> str:
    """Strips a cell, unless it has several lines, where indentation may matter."""
    stripped = cell.strip()
    return cell if "\n" in stripped else stripped


def _repeats_header(texts: list[str], names: list[str]) -> bool:
    """Returns whether a row is the header again, as in files that were concatenated."""
    return [normalise_name(text) for text in texts if len(text) < _MAX_NAME_LENGTH] == names


def _parse_rows(lines: Iterator[str], header: Header, file_name: str) -> Iterator[tuple[int, list[str] | None]]:
    """Yields the number of each row's first line, with its cells, or with None if its quoting is invalid."""
    lines_to_parse, raw_lines = itertools.tee(lines)
    reader = csv.reader(lines_to_parse, delimiter=header.separator, skipinitialspace=True, strict=True)
    while True:
        num_lines_before = reader.line_num
        cells: list[str] | None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = None

        line_number = header.last_line + num_lines_before + 1
        first_line, *later_lines = itertools.islice(raw_lines, reader.line_num - num_lines_before)
        if later_lines:
            require(
                cells is not None and not _are_tab_separated_rows(later_lines, header),
                f"In {file_name}, a quote that opens on line {line_number} is not closed as CSV needs.",
            )

        if cells is None and header.separator == _NO_SEPARATOR:
            cells = [first_line]  # in a single column, the quotes are part of the prompt
        yield line_number, cells


def _are_tab_separated_rows(lines: list[str], header: Header) -> bool:
    """Returns whether the later lines of a quoted cell look like rows themselves.

    Tab-separated files are often written without quoting, so a stray quote would join whole rows into one cell.
    """
    num_tabs = len(header.names) - 1
    return header.separator == "\t" and all(line.lstrip().count("\t") == num_tabs for line in lines)
