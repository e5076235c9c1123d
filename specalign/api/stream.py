"""Streams the text of one request while it is being decoded."""

import threading
from collections.abc import Callable, Generator, Iterator

from specalign.api.results import GenerationResult
from specalign.decoding.detokenizer import IncrementalDetokenizer
from specalign.decoding.request import RequestOutput
from specalign.decoding.sequence import Sequence


class TextStream(Iterator[str]):
    """Yields the generated text in pieces. `result` is set once the stream has ended or been cancelled.

    Decoding advances only while the stream is being iterated. Leaving a `with` block cancels the stream.
    """

    def __init__(
        self,
        decode_loop: Generator[Sequence, None, None],
        detokenizer: IncrementalDetokenizer,
        make_result: Callable[[RequestOutput], GenerationResult],
    ) -> None:
        self.result: GenerationResult | None = None
        self._decode_loop = decode_loop  # yields the sequence after its prefill, and after each round
        self._detokenizer = detokenizer
        self._make_result = make_result
        self._sequence: Sequence | None = None  # None until the prefill
        self._lock = threading.Lock()
        self._is_cancelled = False
        self._error: Exception | None = None

    def __next__(self) -> str:
        with self._lock:
            # A round may give no text, such as when it ends inside a character.
            while self.result is None and not self._is_cancelled:
                self._sequence = self._advance()
                if self._sequence.finish_reason:
                    self._finish()
                if text := self._detokenizer.take_new_text():
                    return text
        raise StopIteration

    def cancel(self) -> None:
        """Stops decoding and frees the decoder. Called from another thread, it waits for the running round to end."""
        self._is_cancelled = True
        with self._lock:
            if self.result is None:
                self._finish()

    close = cancel

    def __enter__(self) -> "TextStream":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def _advance(self) -> Sequence:
        """Runs one round. A generator that has raised is exhausted, which must not look like the end of the text."""
        if self._error:
            raise self._error
        try:
            return next(self._decode_loop)
        except Exception as error:
            self._error = error
            raise

    def _finish(self) -> None:
        if self._sequence is None:
            output = RequestOutput(
                token_ids=[], finish_reason="cancelled", rounds=[], prefill_seconds=0.0, decode_seconds=0.0
            )
        else:
            output = self._sequence.to_output()
        self.result = self._make_result(output)
        self._decode_loop.close()
