"""Finds texts that nearly repeat an earlier one, with MinHash over pairs of words."""

import itertools
import re

from datasketch import MinHash, MinHashLSH

_SIMILARITY = 0.6  # the Jaccard index above which two texts are near-duplicates
_NUM_PERMUTATIONS = 64
# In scripts that put no spaces between words, each character counts as one.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+")


class NearDuplicateFilter:
    """Remembers texts. A look-up takes about the same time however many there are."""

    def __init__(self) -> None:
        self._index = MinHashLSH(threshold=_SIMILARITY, num_perm=_NUM_PERMUTATIONS)
        self._empty = MinHash(num_perm=_NUM_PERMUTATIONS)
        self._keys = itertools.count()

    def add(self, text: str) -> None:
        self._index.insert(next(self._keys), self._signature(text), check_duplication=False)

    def add_if_new(self, text: str) -> bool:
        """Remembers the text and returns True, unless it has no words or resembles one that is remembered."""
        signature = self._signature(text)
        if not _WORD.search(text) or self._index.query(signature):
            return False
        self._index.insert(next(self._keys), signature, check_duplication=False)
        return True

    def _signature(self, text: str) -> MinHash:
        words = ["", *_WORD.findall(text.casefold()), ""]
        signature = self._empty.copy()
        signature.update_batch([" ".join(pair).encode() for pair in itertools.pairwise(words)])
        return signature
