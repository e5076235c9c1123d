"""Rows from CSV and its kin. Every cell stays text."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from specalign.data.readers.columns import RECOGNISED, plain_name
from specalign.data.readers.records import MAX_ROW_CHARACTERS, Record
from specalign.utils.errors import require

SEPARATORS = ",;\t|"
_NONE = "\x1f"  # for a single column, in which a comma is just a comma
_MAX_TITLE_ROWS = 30


@dataclass(frozen=True)
class Header:
    separator: str
    names: list[str]
    line: int  # the last one that it takes up; 0 where a file has no header

    def __str__(self) -> str:
        layout = "one column" if self.separator == _NONE else f"columns separated by {self.separator!r}"
        return f"a table with {layout} and {f'its header on line {self.line}' if self.line else 'no header'}"


def _first_rows(head: str, separator: str) -> list[tuple[int, list[str]]]:
    reader, rows = csv.reader(io.StringIO(head), delimiter=separator, skipinitialspace=True), []
    with suppress(csv.Error):
        for cells in itertools.islice((cells for cells in reader if "".join(cells).strip()), _MAX_TITLE_ROWS):
            rows.append((reader.line_num, cells))
    return rows


def find_header(head: str, column: str | None, is_table: bool) -> Header | None:
    """The row that names the prompts' column. `column` may also be a number, from 1.

    Unless the file `is_table` by its name, a line that merely holds such a word is a prompt.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    separator, width = _likeliest_layout(head)
    if column in (numbers := [str(number) for number in range(1, width + 1)]):
        return Header(separator, numbers, 0)
    wanted, found = {plain_name(column)} if column else RECOGNISED, {}
    for separator in SEPARATORS:
        rows = _first_rows(head, separator)
        filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
        for index, (line, cells) in enumerate(rows):
            # A title fills fewer cells than the header below it.
            if wanted.isdisjoint(map(plain_name, cells)) or max(filled[:index], default=0) >= max(filled[index], 2):
                continue
            regular = [len(row) == len(cells) or len(cells) == 1 for _, row in rows[index + 1 :]]
            if is_table:
                is_header = index == 0 or 2 * sum(regular) > len(regular)
            else:
                is_header = bool(regular) and all(regular) and (index == 0 or (separator == "\t" and filled[index] > 1))
            if is_header:
                found[filled[index], -line, len(cells)] = Header(separator if cells[1:] else _NONE, cells, line)
    # A title may itself be a word such as "Prompts", and a fuller row beats it.
    return found[max(found)] if found else None


def _likeliest_layout(head: str) -> tuple[str, int]:
    widths = {s: min((len(cells) for _, cells in _first_rows(head, s)), default=1) for s in SEPARATORS}
    separator = max(widths, key=widths.__getitem__)
    return separator if widths[separator] > 1 else _NONE, widths[separator]


def first_row(head: str) -> list[str]:
    return next((cells for _, cells in _first_rows(head, _likeliest_layout(head)[0])), [])


def table_records(lines: Iterable[str], header: Header, name: str) -> Iterator[Record]:
    names = [plain_name(cell) for cell in header.names]
    repeated = sorted(cell for cell, count in Counter(names).items() if count > 1 and cell in RECOGNISED)
    require(not repeated, f"{name} has two columns named {', '.join(repeated)}. Rename one.")
    for line, cells in _rows(itertools.islice(lines, header.line, None), header, name):
        # Indentation matters only in a cell of several lines.
        texts = [cell if "\n" in cell.strip() else cell.strip() for cell in cells or ()]
        if cells is None:
            yield Record(f"line {line}", None, "its quotes are not as CSV needs them")
        elif any(texts[len(names) :]):
            yield Record(f"line {line}", None, f"more cells than the header; is a {header.separator!r} unquoted?")
        elif any(texts) and [plain_name(text) for text in texts if len(text) < 200] != names:
            yield Record(f"line {line}", {key: text for key, text in zip(names, texts, strict=False) if key})


def _rows(lines: Iterator[str], header: Header, name: str) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's first line, and its cells if it can be read."""
    parsed, raw = itertools.tee(lines)
    reader = csv.reader(parsed, delimiter=header.separator, skipinitialspace=True, strict=True)
    while True:
        start = reader.line_num
        try:
            cells: list[str] | None = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = None
        first, *later = itertools.islice(raw, reader.line_num - start)
        # Tab-separated files are often written without quoting, so a stray quote would swallow whole rows.
        are_rows = header.separator == "\t" and all(row.lstrip().count("\t") == len(header.names) - 1 for row in later)
        require(
            not later or not (cells is None or are_rows),
            f"In {name}, a quote that opens on line {header.line + start + 1} is not closed as CSV needs.",
        )
        yield header.line + start + 1, [first] if cells is None and header.separator == _NONE else cells
