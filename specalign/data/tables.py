"""Rows from CSV and its kin. Every cell stays text."""

import csv
import io
import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from specalign.data.columns import RECOGNISED, plain_name
from specalign.data.records import MAX_ROW_CHARACTERS, Record
from specalign.errors import UserError, require

SEPARATORS = ",;\t|"
_NONE = "\x1f"  # for a single column, in which a comma is just a comma
_MAX_TITLE_ROWS = 30


@dataclass(frozen=True)
class Header:
    separator: str
    names: list[str]
    line: int  # the last one that it takes up; 0 where a file has no header
    is_regular: bool = True  # the rows below have as many cells

    def __str__(self) -> str:
        layout = "one column" if self.separator == _NONE else f"columns separated by {self.separator!r}"
        return f"a table with {layout} and {f'its header on line {self.line}' if self.line else 'no header'}"


def _first_rows(head: str, separator: str) -> list[tuple[int, list[str]]]:
    reader, rows = csv.reader(io.StringIO(head), delimiter=separator, skipinitialspace=True), []
    with suppress(csv.Error):
        for cells in itertools.islice((cells for cells in reader if "".join(cells).strip()), _MAX_TITLE_ROWS):
            rows.append((reader.line_num, cells))
    return rows


def find_header(head: str, column: str | None) -> Header | None:
    """The first row that names the prompts' column, below any title. `column` may also be a number, from 1."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    separator, width = _likeliest_layout(head)
    if column in (numbers := [str(number) for number in range(1, width + 1)]):
        return Header(separator, numbers, 0)
    wanted, found = {plain_name(column)} if column else RECOGNISED, []
    for separator in SEPARATORS:
        rows = _first_rows(head, separator)
        for index, (line, cells) in enumerate(rows):
            below = [len(row) for _, row in rows[index + 1 :]]
            is_regular = 2 * below.count(len(cells)) > len(below)
            if wanted & set(map(plain_name, cells)):
                found.append(Header(separator if len(cells) > 1 else _NONE, cells, line, is_regular or len(cells) == 1))
    # A title may itself be a word such as "Prompts", and the widest row beats it.
    return max(found, key=lambda header: (header.is_regular and len(header.names), -header.line), default=None)


def _likeliest_layout(head: str) -> tuple[str, int]:
    widths = {s: min((len(cells) for _, cells in _first_rows(head, s)), default=1) for s in SEPARATORS}
    separator = max(widths, key=widths.__getitem__)
    return separator if widths[separator] > 1 else _NONE, widths[separator]


def first_row(head: str) -> list[str]:
    return next((cells for _, cells in _first_rows(head, _likeliest_layout(head)[0])), [])


def table_records(lines: Iterable[str], header: Header, name: str) -> Iterator[Record]:
    names = [plain_name(cell) for cell in header.names]
    repeated = sorted({cell for cell in names if names.count(cell) > 1} & RECOGNISED)
    require(not repeated, f"{name} has two columns named {', '.join(repeated)}. Rename one.")
    unread = itertools.islice(lines, header.line, None)
    reader = csv.reader(unread, delimiter=header.separator, skipinitialspace=True, strict=True)
    while True:
        first = header.line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if header.line + reader.line_num > first or "limit" in str(error):
                raise UserError(f"In {name}, a quote that opens on line {first} is not closed as CSV needs.") from None
            yield Record(f"line {first}", None, "its quotes are not as CSV needs them")
            continue
        if cells is None:
            return
        # Indentation matters only in a cell of several lines.
        cells = [cell if "\n" in cell.strip() else cell.strip() for cell in cells]
        if any(cells[len(names) :]):
            yield Record(f"line {first}", None, f"more cells than the header; is a {header.separator!r} unquoted?")
        elif any(cells) and [plain_name(cell) for cell in cells if len(cell) < 200] != names:
            yield Record(f"line {first}", {key: cell for key, cell in zip(names, cells, strict=False) if key})
