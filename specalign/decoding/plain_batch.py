"""Plain decoding of many prompts at once. A row that finishes gives its place to the next prompt."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import torch
from torch import Tensor

from specalign.decoding.sampling import Sampler, SamplingParams
from specalign.target.batch_cache import BatchCache
from specalign.target.cache import KVCache
from specalign.target.hidden_states import HiddenStates
from specalign.target.runner import NO_POSITIONS, ModelRunner

_MAX_PADDING = 0.05  # of a prefill


@dataclass(frozen=True)
class PlainRequest:
    prompt: list[int]
    seed: int = 0  # its own, so that its answer does not depend on its neighbours
    aux_layer_ids: Sequence[int] = ()


@dataclass(frozen=True)
class PlainOutput:
    token_ids: list[int]
    finish_reason: str
    hidden_states: HiddenStates  # each [prompt + answer - 1, width], on the CPU: the last token is never read


@dataclass
class _Row:
    index: int  # of its request
    sequence: list[int]  # the target has read all of it but the last token
    states: dict[int, list[Tensor]]
    uniforms: list[float] = field(default_factory=list)  # those not yet used, the next one last


def prefill_rows(batch_size: int) -> int:
    """The most prompts that are read in one pass. They then wait, in a cache of their own, for a place in the batch."""
    return max(1, batch_size // 8)


@torch.inference_mode()
def generate_plain(
    target: ModelRunner,
    requests: Sequence[PlainRequest],
    batch_size: int,
    max_new_tokens: int,
    sampling: SamplingParams,
    stop_ids: Collection[int],
    on_progress: Callable[[int], object] = lambda _: None,
) -> Iterator[tuple[int, PlainOutput]]:
    """Yields each answer as it is finished, with the index of its request.

    `on_progress` hears how much of the budget of `max_new_tokens` a request each step has settled.
    """
    if not requests:
        return
    prompts = [request.prompt for request in requests]
    prefills = _Prefills(target, requests, prefill_rows(batch_size))
    waiting, longest = iter(prefills), max(map(len, prompts))
    cache = BatchCache(prefills.prefix, min(batch_size, len(requests)), 0, longest)
    cache.keep(longest - 1)

    def admit(slot: int) -> _Row | None:
        for row, source, line in waiting:
            cache.put_row(slot, source, line, len(row.sequence) - 1)
            row.uniforms = Sampler(sampling, target.device, requests[row.index].seed).uniforms(max_new_tokens).tolist()
            row.uniforms.reverse()
            return row
        return None

    rows = [row for slot in range(batch_size) if (row := admit(slot))]
    while rows:
        cache.keep_last(max(len(row.sequence) for row in rows) - 1)
        _step(target, rows, cache, sampling)
        on_progress(len(rows))
        following: list[_Row | None] = list(rows)
        for slot, row in enumerate(rows):
            is_stopped = row.sequence[-1] in stop_ids
            if is_stopped or not row.uniforms or len(row.sequence) >= target.context_length:
                on_progress(len(row.uniforms))
                hidden_states = {layer_id: torch.cat(parts) for layer_id, parts in row.states.items()}
                answer = row.sequence[len(prompts[row.index]) :]
                yield row.index, PlainOutput(answer, "stop" if is_stopped else "length", hidden_states)
                following[slot] = admit(slot)
        slots = _fill_gaps([row is not None for row in following])
        if len(slots) < len(rows):
            cache.keep_rows(slots)
        rows = [row for slot in slots if (row := following[slot])]


def _step(target: ModelRunner, rows: Sequence[_Row], cache: BatchCache, sampling: SamplingParams) -> None:
    tokens = target.tensor([row.sequence[-1] for row in rows])[:, None]
    positions = target.tensor([len(row.sequence) - 1 for row in rows])[:, None]
    real = torch.arange(cache.length + 1, device=target.device) >= cache.length - positions
    aux_layer_ids = sorted({layer_id for row in rows for layer_id in row.states})
    output = target(tokens, cache, aux_layer_ids=aux_layer_ids, positions=positions, mask=real.long())
    logits = output.logits[:, 0]
    if sampling.repetition_penalty != 1.0:
        logits = sampling.penalise(logits, _padded(target, [row.sequence for row in rows]))
    picks = sampling.pick(logits, torch.tensor([row.uniforms.pop() for row in rows], device=target.device))
    hidden_states = {layer_id: states.cpu() for layer_id, states in output.hidden_states.items()}
    for slot, (row, pick) in enumerate(zip(rows, picks.tolist(), strict=True)):
        row.sequence.append(pick)
        for layer_id, parts in row.states.items():
            parts.append(hidden_states[layer_id][slot])


class _Prefills:
    """Reads each prompt but for its last token, with no logits. What all prompts start with is read once."""

    def __init__(self, target: ModelRunner, requests: Sequence[PlainRequest], max_rows: int) -> None:
        self._target, self._requests, self._max_rows = target, requests, max_rows
        self._aux_layer_ids = sorted({layer_id for request in requests for layer_id in request.aux_layer_ids})
        columns = zip(*(request.prompt[:-1] for request in requests), strict=False)
        self._shared = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
        self.prefix = KVCache()
        # With nothing shared, one token still shows what shape the cache has.
        self._prefix_states = self._read([requests[0].prompt[: max(self._shared, 1)]], self.prefix)

    def __iter__(self) -> Iterator[tuple[_Row, KVCache, int]]:
        """Each row, with the cache and the line of it that holds its prompt."""
        shared = self._shared
        for group in self._groups():
            rests = [self._requests[index].prompt[shared:-1] for index in group]
            cache = BatchCache(self.prefix, len(group), shared, len(rests[0]))
            hidden_states = self._read(rests, cache) if rests[0] else self._prefix_states
            for line, (index, rest) in enumerate(zip(group, rests, strict=True)):
                request = self._requests[index]
                states = {layer_id: [self._prefix_states[layer_id][0, :shared]] for layer_id in request.aux_layer_ids}
                for layer_id in states if rest else ():
                    states[layer_id].append(hidden_states[layer_id][line, : len(rest)])
                yield _Row(index, list(request.prompt), states), cache, line

    def _groups(self) -> Iterator[list[int]]:
        """Longest first: a new row then fits where an old one was, and too little memory shows at the start."""
        lengths, group = [len(request.prompt) - self._shared for request in self._requests], list[int]()
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            if group and (len(group) == self._max_rows or lengths[index] < (1 - _MAX_PADDING) * lengths[group[0]]):
                yield group
                group = []
            group.append(index)
        yield group

    def _read(self, lines: Sequence[list[int]], cache: KVCache) -> HiddenStates:
        # No token sees the padding after it, so there is no mask.
        output = self._target(
            _padded(self._target, lines), cache, aux_layer_ids=self._aux_layer_ids, logits_at=NO_POSITIONS
        )
        return {layer_id: states.cpu() for layer_id, states in output.hidden_states.items()}


def _padded(target: ModelRunner, lines: Sequence[list[int]]) -> Tensor:
    """Padding repeats a token of the line, so the repetition penalty can ignore it."""
    width = max(map(len, lines))
    return target.tensor([token for line in lines for token in line + line[:1] * (width - len(line))]).view(-1, width)


def _fill_gaps(alive: list[bool]) -> list[int]:
    """The slots still alive, ordered so that as few as possible move."""
    count = sum(alive)
    tail = (slot for slot in range(count, len(alive)) if alive[slot])
    return [slot if alive[slot] else next(tail) for slot in range(count)]
