"""A few greedy answers in detail: where a round's time goes, and which tokens the drafter got."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.sequence import RequestOutput
from specalign.evaluation.timing import without_captures

_PROMPT_CHARACTERS = 400


@contextmanager
def _timing(owner: Any, method: str, now: Callable[[], float], seconds: dict[str, float]) -> Iterator[None]:
    untimed = getattr(owner, method)

    def timed(*arguments: Any, **options: Any) -> Any:
        started, result = now(), untimed(*arguments, **options)
        seconds[method] += now() - started
        return result

    setattr(owner, method, timed)
    try:
        yield
    finally:
        delattr(owner, method)


def profile(
    decoder: Decoder,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    sampling: SamplingParams,
    stop_ids: Collection[int],
) -> tuple[list[RequestOutput], dict[str, float] | None]:
    """The answers, and the milliseconds of a round by part. That timing makes a GPU wait, so no speed uses it."""
    seconds: dict[str, float] = {}

    def decode(prompt: list[int]) -> RequestOutput:
        seconds.update(draft=0.0, forward_step=0.0)
        return decoder.decode(prompt, max_new_tokens, sampling, stop_ids)

    outputs, drafting, verifying = [], 0.0, 0.0
    with (
        _timing(decoder.policy, "draft", decoder.now, seconds),
        _timing(decoder.target, "forward_step", decoder.now, seconds),
    ):
        for prompt in prompts:
            outputs.append(without_captures(partial(decode, prompt)))
            drafting, verifying = drafting + seconds["draft"], verifying + seconds["forward_step"]
    num_rounds, total = sum(len(output.rounds) for output in outputs), sum(output.decode_seconds for output in outputs)
    parts = {"drafting": drafting, "target": verifying, "other": total - drafting - verifying}
    return outputs, {part: 1000 * spent / num_rounds for part, spent in parts.items()} if num_rounds else None


def sample(tokenizer: Any, prompt: list[int], decoded: RequestOutput) -> dict[str, Any]:
    """The answer in pieces: `accepted` drafts, tokens that `corrected` one, and the target's `own` further tokens."""
    kinds = ["own"]
    for offered, accepted, emitted in decoded.rounds:
        kinds += ["accepted"] * accepted + ["corrected" if accepted < offered else "own"] * (emitted - accepted)
    pieces, shown = [], ""
    for count, kind in enumerate(kinds, 1):
        text = tokenizer.decode(decoded.token_ids[:count], clean_up_tokenization_spaces=False)
        # A character may take several tokens, and goes with the last of them.
        if not text.endswith("\ufffd") or count == len(kinds):
            pieces.append({"kind": kind, "text": text[len(shown) :]})
            shown = text
    asked = tokenizer.decode(prompt)
    return {"prompt": "…" * (len(asked) > _PROMPT_CHARACTERS) + asked[-_PROMPT_CHARACTERS:], "pieces": pieces}
