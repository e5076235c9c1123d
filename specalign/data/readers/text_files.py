"""Reads prompts from plain text, one to a line or one to a paragraph."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from specalign.data.readers.records import Record

log = logging.getLogger(__name__)


def line_records(lines: Iterable[str], path: Path, section: str) -> Iterator[Record]:
    """Yields each line that is not blank. Warns once if the file seems to be made of paragraphs."""
    has_warned = False
    for paragraph_index, paragraph in enumerate(_paragraphs(lines)):
        for line_index, (line_number, line) in enumerate(paragraph):
            if paragraph_index > 0 and line_index > 0 and not has_warned:
                remedy = f"If its paragraphs are the prompts, give {section}.text_rows=paragraphs."
                log.warning("Each line of %s is taken as a prompt. %s", path, remedy)
                has_warned = True
            yield Record(f"line {line_number}", line.strip())


def paragraph_records(lines: Iterable[str]) -> Iterator[Record]:
    """Yields the text of each paragraph."""
    for paragraph in _paragraphs(lines):
        line_numbers, texts = zip(*paragraph, strict=True)
        yield Record(f"line {line_numbers[0]}", "".join(texts).strip())


def _paragraphs(lines: Iterable[str]) -> Iterator[Iterator[tuple[int, str]]]:
    """Yields each run of lines between blank lines, with the lines' numbers."""
    numbered_lines = enumerate(lines, 1)
    for has_text, run in itertools.groupby(numbered_lines, key=lambda numbered: bool(numbered[1].strip())):
        if has_text:
            yield run
