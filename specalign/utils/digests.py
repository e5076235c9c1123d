"""Hashes values and files. The results are stored in runs, so they must be the same in every process and release."""

import hashlib
import json
import zlib
from pathlib import Path
from typing import Any

# A digest has this many hexadecimal digits, which is 64 bits.
_DIGEST_LENGTH = 16

# A file is read in blocks of this size.
_BLOCK_BYTES = 1 << 20


def digest(value: Any) -> str:
    """Returns a short hash of a value that JSON can hold. The order of a dict's keys does not matter."""
    text = json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]


class ListDigest:
    """Computes the `digest` of a list from one item at a time."""

    def __init__(self) -> None:
        self._hasher = hashlib.sha256(b"[")
        self._separator = ""

    def append(self, item: Any) -> None:
        self._hasher.update((self._separator + json.dumps(item, sort_keys=True)).encode())
        self._separator = ", "

    @property
    def value(self) -> str:
        closed = self._hasher.copy()
        closed.update(b"]")
        return closed.hexdigest()[:_DIGEST_LENGTH]


def derive_seed(*parts: Any) -> int:
    """Returns a 64-bit random seed that depends only on these values."""
    return int(digest(parts), base=16)


def checksum(path: Path) -> int:
    """Returns the CRC-32 of a file's content."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
    return crc
