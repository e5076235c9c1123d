"""Continuous batching: admits waiting requests to free slots of the KV cache, and forms each round's batch."""

from collections import abc, deque
from itertools import takewhile

import torch

from specalign.decoding.batch import Batch, bucket
from specalign.decoding.request import Request
from specalign.decoding.sequence import Sequence

# Prompts share a prefill only if the shortest is at least this fraction of the longest, since the rest is padding.
_MIN_LENGTH_RATIO = 0.95

# A large batch is refilled once this fraction of its slots is free, so that several prompts share one prefill.
_REFILL_FRACTION = 1 / 16

# Larger chunks would take more memory, and be no faster.
_CHUNK_SIZES = {"cpu": 512, "cuda": 2048}


def prefill_chunk_size(device_type: str) -> int:
    """Returns the most tokens in one prefill pass."""
    return _CHUNK_SIZES[device_type]


class Scheduler:
    """Runs requests in their order, with at most `batch_size` at a time."""

    def __init__(
        self,
        requests: abc.Sequence[Request],
        batch_size: int,
        context_length: int,
        device: torch.device,
        pads_prompts: bool = True,
    ) -> None:
        """Unless `pads_prompts`, only prompts of one length share a prefill."""
        self.num_slots = min(batch_size, len(requests))
        self.running: list[Sequence] = []  # in the order of their slots

        # The tokens that all prompts start with are prefilled once, and then stay in every slot. Each prompt keeps at
        # least its last token, whose logits give its first output.
        self.shared_prefix = _common_prefix([request.prompt[:-1] for request in requests]) if len(requests) > 1 else []

        self._waiting = deque(enumerate(requests))
        self._free_slots = list(range(self.num_slots))
        self._context_length = context_length
        self._device = device
        self._min_length_ratio = _MIN_LENGTH_RATIO if pads_prompts else 1.0
        self._is_refilling = True

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self.running)

    def admit(self) -> list[Sequence]:
        """Starts the next requests that can share one prefill. Returns none if a round should run instead."""
        num_worth_refilling = min(int(_REFILL_FRACTION * self.num_slots), len(self._waiting))
        self._is_refilling |= len(self._free_slots) >= num_worth_refilling
        if not self._is_refilling:
            return []

        admitted: list[Sequence] = []
        while self._waiting and self._free_slots and self._can_join(self._waiting[0][1], admitted):
            request_index, request = self._waiting.popleft()
            max_length = min(len(request.prompt) + request.max_new_tokens, self._context_length)
            sequence = Sequence(request_index, request, slot=self._free_slots.pop(0), max_length=max_length)
            admitted.append(sequence)
            self.running.append(sequence)

        self.running.sort(key=lambda sequence: sequence.slot)
        self._is_refilling = bool(admitted)
        return admitted

    def batch(self, is_captured: bool) -> Batch:
        """Returns the running sequences. For a captured round, they are padded to a bucket with free slots."""
        num_padding = bucket(len(self.running)) - len(self.running) if is_captured else 0
        return Batch(
            sequences=list(self.running),
            device=self._device,
            is_captured=is_captured,
            padding_slots=self._free_slots[:num_padding],
            shared_prefix_length=len(self.shared_prefix),
        )

    def finish(self, sequence: Sequence) -> None:
        """Frees the slot of a sequence that has ended."""
        self.running.remove(sequence)
        self._free_slots = sorted([*self._free_slots, sequence.slot])

    def _can_join(self, request: Request, admitted: list[Sequence]) -> bool:
        # A round has one set of sampling parameters, so a request with others waits for the batch to empty.
        if self.running and request.sampling != self.running[0].request.sampling:
            return False
        if not admitted:
            return True

        prompts = [request.prompt, *(sequence.request.prompt for sequence in admitted)]
        lengths = [len(prompt) - len(self.shared_prefix) for prompt in prompts]
        fits_one_pass = len(lengths) * max(lengths) <= prefill_chunk_size(self._device.type)
        return fits_one_pass and min(lengths) >= self._min_length_ratio * max(lengths)


def _common_prefix(token_lists: list[list[int]]) -> list[int]:
    # Whatever the first and the last in sorted order share, all the lists between them share too.
    pairs = zip(min(token_lists), max(token_lists), strict=False)
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
