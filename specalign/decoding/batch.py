"""Plain decoding of many prompts at once, for writing a corpus."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from specalign.decoding.sampling import Sampler, Sampling
from specalign.target.cache import KVCache
from specalign.target.model import LAST, Features, LanguageModel


@dataclass(frozen=True)
class Answer:
    token_ids: list[int]
    finish_reason: str
    features: Features  # each [prompt + answer - 1, width], on the CPU: the last token is never read


@torch.inference_mode()
def answer_batch(
    target: LanguageModel,
    prompts: Sequence[list[int]],
    seeds: Sequence[int],
    max_new_tokens: int,
    sampling: Sampling,
    stop_ids: Collection[int],
    taps: Sequence[int] = (),
    on_progress: Callable[[int], object] = lambda _: None,
) -> list[Answer]:
    """Each row has its own seed, so its answer does not depend on its neighbours. Finished rows leave the batch.

    `on_progress` hears how much of the budget of `max_new_tokens` a row each step has settled.
    """
    width = max(map(len, prompts))
    # Padding repeats a token of the row, so the repetition penalty can ignore it.
    tokens = torch.stack([target.tensor(prompt[:1] * (width - len(prompt)) + prompt) for prompt in prompts])
    real = torch.arange(width, device=target.device) >= target.tensor([width - len(p) for p in prompts])[:, None]
    uniforms = torch.stack([Sampler(sampling, target.device, seed).uniforms(max_new_tokens) for seed in seeds])
    budgets = [min(max_new_tokens, target.context_length - len(prompt)) for prompt in prompts]
    answers: list[list[int]] = [[] for _ in prompts]
    states: list[dict[int, list[Tensor]]] = [{tap: [] for tap in taps} for _ in prompts]
    cache, active, step = KVCache(), list(range(len(prompts))), 0

    while active:
        unread = slice(cache.length, None)
        positions = (real.cumsum(-1) - 1).clamp(min=0)[:, unread]
        output = target(tokens[:, unread], cache, taps=taps, logits_at=LAST, positions=positions, mask=real.long())
        logits = output.logits[:, 0]
        if sampling.repetition_penalty != 1.0:
            logits = sampling.penalise(logits, tokens)
        picks = sampling.pick(logits, uniforms[active, step])
        tokens = torch.cat([tokens, picks[:, None]], dim=1)
        real = torch.cat([real, real[:, -1:]], dim=1)
        for tap, batch_states in output.features.items():
            for row, row_states in zip(active, batch_states.cpu(), strict=True):
                states[row][tap].append(row_states[-len(prompts[row]) :])
        for row, pick in zip(active, picks.tolist(), strict=True):
            answers[row].append(pick)
        step += 1

        slots = _fill_gaps([answers[row][-1] not in stop_ids and step < budgets[row] for row in active])
        on_progress(len(active) + (len(active) - len(slots)) * (max_new_tokens - step))
        if len(slots) < len(active):
            cache.keep_rows(slots)
            tokens, real, active = tokens[slots], real[slots], [active[slot] for slot in slots]

    return [
        Answer(ids, "stop" if ids[-1] in stop_ids else "length", {tap: torch.cat(row[tap]) for tap in taps})
        for ids, row in zip(answers, states, strict=True)
    ]


def _fill_gaps(alive: list[bool]) -> list[int]:
    """The slots still alive, ordered so that as few as possible move."""
    count = sum(alive)
    tail = (slot for slot in range(count, len(alive)) if alive[slot])
    return [slot if alive[slot] else next(tail) for slot in range(count)]
