"""Tests streaming: incremental detokenization, stop strings, cancelling, and use from several threads."""

import random
import threading

import pytest
import tiny
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from specalign import SpeculativeDecoder, UserError
from specalign.decoding.detokenizer import IncrementalDetokenizer

TEXT = "Grüße, 世界 🙂! Stop. Stopped… ab"


@pytest.fixture(scope="module")
def decoder(zoo):
    return SpeculativeDecoder.from_pretrained(zoo.folder("llama"), zoo.trained("llama", "eagle3")[1], 3, device="cpu")


@pytest.fixture
def prompt(zoo):
    return zoo.rows("llama")[0].prompt_ids


def stream_pieces(tokenizer, token_ids, stop_strings=()):
    detokenizer = IncrementalDetokenizer(tokenizer, stop_strings)
    pieces = []
    for token in token_ids:
        is_stopped = detokenizer.add_token(token)
        pieces.append(detokenizer.take_new_text())
        if is_stopped:
            break
    detokenizer.close()
    return [*pieces, detokenizer.take_new_text()]


def test_a_character_is_never_split():
    tokenizer = tiny.make_tokenizer()
    pieces = stream_pieces(tokenizer, tokenizer.encode(TEXT))
    assert "".join(pieces) == TEXT
    assert "🙂" in pieces


def test_spaces_and_bytes_as_sentencepiece_writes_them():
    words = ["<s>", "▁Hi", "▁there", "▁", *(f"<0x{byte:02X}>" for byte in "é🙂".encode())]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
    assert "".join(stream_pieces(tokenizer, [1, 0, 2, 3, *range(4, 10), 0, 1])) == "Hi there é🙂 Hi"


def test_nothing_of_a_stop_string_is_streamed():
    tokenizer = tiny.make_tokenizer()
    rng = random.Random(0)
    assert (
        "".join(stream_pieces(tokenizer, tokenizer.encode(TEXT), ["Stopped", "abc"])) == TEXT[: TEXT.index("Stopped")]
    )
    for _ in range(100):
        text, stop = ("".join(rng.choices("ab界", k=length)) for length in (12, rng.randint(1, 4)))
        assert "".join(stream_pieces(tokenizer, tokenizer.encode(text), [stop])) == text.partition(stop)[0]


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "seed": 3, "repetition_penalty": 1.4}])
def test_a_stream_is_the_text_of_generate(decoder, prompt, options):
    whole = decoder.generate(prompt, 40, **options)
    stream = decoder.stream(prompt, 40, **options)
    pieces = list(stream)
    assert "".join(pieces) == whole.text == stream.result.text
    assert all(pieces)
    assert len(pieces) > 3
    assert (stream.result.token_ids, stream.result.finish_reason) == (whole.token_ids, whole.finish_reason)
    stop = next(character for character in whole.text[6:] if character != "\ufffd")
    stream = decoder.stream(prompt, 40, stop=["never", stop], **options)
    assert "".join(stream) == whole.text.partition(stop)[0] == decoder.generate(prompt, 40, stop=stop, **options).text
    ids = stream.result.token_ids
    assert stream.result.finish_reason == "stop"
    assert ids == whole.token_ids[: len(ids)]
    assert [stop in tiny.make_tokenizer().decode(part) for part in (ids[:-1], ids)] == [False, True]


def test_a_stream_that_is_cancelled_or_dropped_frees_the_decoder(decoder, prompt):
    expected = decoder.generate(prompt, 40).token_ids
    with decoder.stream(prompt, 40) as stream:
        next(stream)
        with pytest.raises(UserError, match="stream is open"):
            decoder.generate(prompt)
    ids = stream.result.token_ids
    assert stream.result.finish_reason == "cancelled"
    assert ids == expected[: len(ids)] != expected
    assert not list(stream)
    for _ in decoder.stream(prompt, 40):
        break
    unstarted = decoder.stream(prompt, 40)
    unstarted.cancel()
    assert unstarted.result.token_ids == []
    assert decoder.generate(prompt, 40).token_ids == expected


def test_other_threads_wait_for_a_stream_and_can_cancel_it(decoder, prompt):
    stream = decoder.stream(prompt, 40)
    results = []
    next(stream)
    waiting = threading.Thread(target=lambda: results.append(decoder.generate(prompt, 8)))
    waiting.start()
    waiting.join(0.2)
    assert not results
    threading.Thread(target=stream.cancel).start()
    waiting.join()
    assert stream.result.finish_reason == "cancelled"
    assert results[0].token_ids == decoder.generate(prompt, 8).token_ids


@pytest.mark.parametrize("arguments", [{"stop": ""}, {"stop": [2]}, {"stop": 2}, {"max_new_tokens": 0}, {"seed": "a"}])
def test_bad_arguments_fail_before_the_first_piece(decoder, arguments):
    with pytest.raises(UserError, match=next(iter(arguments))):
        decoder.stream("Hi", **arguments)


def test_a_refused_stream_never_reads_as_empty(decoder, prompt):
    with decoder.stream(prompt, 24) as first:
        next(first)
        second = decoder.stream(prompt, 24)
        for _ in range(2):
            with pytest.raises(UserError, match="A stream is open"):
                next(second)
