"""Cuts a stream into lists."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yields lists of `size` items, of which the last may be shorter. Python has this in itertools from 3.12."""
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch
