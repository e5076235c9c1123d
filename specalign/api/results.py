"""What the public decoder returns."""

import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

from specalign.decoding.detokenizer import IncrementalDetokenizer
from specalign.decoding.sequence import RequestOutput, Row
from specalign.drafters.ssd.proposer import SSDReport


@dataclass(frozen=True)
class GenerationResult:
    token_ids: list[int]  # the new tokens, through the stop token or the one that completed a stop string
    text: str  # without special tokens or the stop string
    finish_reason: str  # "stop", "length" or "cancelled"
    accepted_length: float  # tokens emitted per target pass after the prefill
    acceptance_rate: float | None  # accepted / drafted; None if nothing was drafted
    tokens_per_second: float | None  # prefill excluded; None if the prefill gave the only token
    is_lossy: bool  # typical acceptance was used, so the tokens do not have the target's distribution
    rounds_by_drafter: dict[str, int]
    ssd: SSDReport | None


class TextStream(Iterator[str]):
    """An answer in pieces. `result` is set once it has ended or been cancelled."""

    def __init__(
        self,
        rows: Generator[Row, None, None],
        detokenizer: IncrementalDetokenizer,
        report: Callable[[RequestOutput], GenerationResult],
    ) -> None:
        self.result: GenerationResult | None = None
        self._rows, self._detokenizer, self._report = rows, detokenizer, report
        self._row: Row | None = None
        self._busy, self._is_cancelled = threading.Lock(), False

    def __next__(self) -> str:
        with self._busy:
            while self.result is None and not self._is_cancelled:
                self._row = next(self._rows)
                if self._row.finish_reason:
                    self._end()
                if piece := self._detokenizer.take():
                    return piece
        raise StopIteration

    def cancel(self) -> None:
        """Frees the decoder. From another thread, it waits for the round that is running."""
        self._is_cancelled = True
        with self._busy:
            if self.result is None:
                self._end()

    close = cancel

    def __enter__(self) -> "TextStream":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def _end(self) -> None:
        self.result = self._report(self._row.decoded() if self._row else RequestOutput([], "cancelled", [], 0.0, 0.0))
        self._rows.close()
