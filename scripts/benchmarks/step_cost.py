"""Counts a training step's operations as more examples are packed into it, and its memory as one row grows longer.

It trains EAGLE-3 and DSpark for a small random model. The hidden states are random, so only the drafter's step counts.
"""

import argparse
import tempfile
import weakref
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from random_models import make_random_model, make_trainer, make_untrained_drafter
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedTokenizerFast

from specalign.data.example import Example
from specalign.data.hidden_state_source import HiddenStateSource
from specalign.data.layout import BatchLayout
from specalign.data.splits import TRAIN
from specalign.target.hidden_states import HiddenStates
from specalign.target.runner import ModelRunner
from specalign.training.loop import Trainer
from specalign.training.schedule import Schedule

_METHODS = ("eagle", "dspark")
_PACKED_TOKENS = 4096


class RandomHiddenStates(HiddenStateSource):
    def __init__(self, target: ModelRunner) -> None:
        self.device = target.device
        self.dtype = target.placement.dtype
        self._width = target.head.hidden_size

    def read(self, layout: BatchLayout, layer_ids: Sequence[int]) -> HiddenStates:
        shape = (*layout.input_ids.shape, self._width)
        return {layer_id: torch.randn(shape, device=self.device, dtype=self.dtype) for layer_id in layer_ids}


class _StepProbe(TorchDispatchMode):
    """Counts the dispatched operations by name, and follows the bytes of the tensors that they create."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.peak_bytes = 0
        self._live_bytes = 0
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = op(*arguments, **options or {})
        self.counts[str(op)] += 1

        # A view of a tensor that existed before takes no new memory.
        self._storages.update(_storages_in([arguments, options]))
        for storage in _storages_in(result):
            if storage not in self._storages:
                self._storages.add(storage)
                self._live_bytes += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)
        return result

    def _free(self, num_bytes: int) -> None:
        self._live_bytes -= num_bytes


def _storages_in(values: Any) -> list[Any]:
    return [leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def split_into_examples(num_tokens: int, num_examples: int, vocab_size: int) -> list[Example]:
    """Returns examples of one length that have `num_tokens` inputs in all, of which three quarters have a label."""
    length = num_tokens // num_examples
    loss_mask = [0] * (length // 4 + 1) + [1] * (length - length // 4)
    texts = torch.randint(vocab_size, (num_examples, length + 1), generator=torch.Generator().manual_seed(0))
    return [Example(index, TRAIN, "", text, loss_mask, "length") for index, text in enumerate(texts.tolist())]


def count_operations(trainer: Trainer, schedule: Schedule, examples: Sequence[Example]) -> Counter[str]:
    """Counts the second step, since the first also tries the kernels and creates the optimiser's state."""
    steps = trainer.steps(examples, schedule)
    next(steps)
    with _StepProbe() as probe:
        next(steps)
    return probe.counts


def peak_step_bytes(trainer: Trainer, schedule: Schedule, examples: Sequence[Example]) -> int:
    """Returns the most that the tensors created in the first step take at one time."""
    with _StepProbe() as probe:
        next(trainer.steps(examples, schedule))
    return probe.peak_bytes


def _prepare(method: str, target: ModelRunner, num_tokens: int, num_examples: int) -> tuple[Trainer, Schedule, list]:
    examples = split_into_examples(num_tokens, num_examples, target.vocab_size)
    module = make_untrained_drafter(method, target)
    settings = {"packing": True, "max_length": num_tokens, "batch_size": num_examples, "max_steps": 2, "compile": False}
    trainer = make_trainer(method, module, target, RandomHiddenStates(target), **settings)
    return trainer, Schedule(trainer.settings, module.settings, num_examples, seed=0), examples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, nargs="+", default=[2, 8, 64], help=f"in {_PACKED_TOKENS} tokens")
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 16384, 32768])
    parser.add_argument("--size", default="tiny")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        target = make_random_model(Path(folder), args.size, args.device, layer_kernel="stock")
        # DSpark looks for a mask token in the tokenizer.
        words = Tokenizer(WordLevel({str(token_id): token_id for token_id in range(target.vocab_size)}, "0"))
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(target.source.folder)
        _print_tables(target, args.examples, args.lengths)


def _print_tables(target: ModelRunner, example_counts: Sequence[int], lengths: Sequence[int]) -> None:
    print(f"| Method | Examples in {_PACKED_TOKENS} tokens | Operations |\n|---|--:|--:|")
    for method in _METHODS:
        for num_examples in example_counts:
            counts = count_operations(*_prepare(method, target, _PACKED_TOKENS, num_examples))
            print(f"| {method} | {num_examples} | {counts.total():,} |", flush=True)

    print("\n| Method | Tokens in one row | Peak of the step's tensors (MB) |\n|---|--:|--:|")
    for method in _METHODS:
        for length in lengths:
            peak_bytes = peak_step_bytes(*_prepare(method, target, length, num_examples=1))
            print(f"| {method} | {length:,} | {peak_bytes / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
