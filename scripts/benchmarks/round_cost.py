"""Counts what a round costs a GPU's host: the PyTorch operations that it dispatches, and its reads of the device.

It runs on a CPU, with tiny random models and stock kernels, which make the decoder take a GPU's steps without graphs.
Nothing is timed. The operations should not grow with the batch, and a round should read the device once.
"""

import argparse
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from benchmarking import CPU, print_table
from random_models import (
    make_random_model,
    make_trainer,
    make_untrained_drafter,
    random_examples,
    random_prompts,
    save_and_load,
)
from tokenizers import Tokenizer, models
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedTokenizerFast

from specalign.data.hidden_state_source import ModelHiddenStates
from specalign.decoding.loop import Decoder
from specalign.decoding.policies.cost_model import CostModel, DraftCost, TargetCost
from specalign.decoding.proposer import Proposer
from specalign.decoding.request import Request
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import AUTO, DraftShape
from specalign.drafters.common.draft_model_proposer import DraftModelProposer
from specalign.target.runner import ModelRunner

_SMALL_BATCH = 2
_LARGE_BATCH = 32
_PROMPT_LENGTH = 12
_SHAPES = (DraftShape.chain(3), DraftShape.parse("tree:8x3"), AUTO)
_SAMPLINGS = {"greedy": SamplingParams(), "sampled": SamplingParams(1.0, top_k=40, top_p=0.9, repetition_penalty=1.1)}

# As on a GPU, verifying is cheap enough that the adaptive policy drafts for a batch too.
_GPU_COSTS = CostModel(
    target=TargetCost(token_counts=[1, 256], seconds=[1, 2]),
    drafters=[DraftCost(first_level_seconds=0.03, next_level_seconds=0.03, catch_up_seconds=0.001)],
)

_READS = ("tolist", "item", "cpu", "numpy", "nonzero", "equal", "__bool__", "__int__", "__float__", "__index__")


class OperationCounter(TorchDispatchMode):
    """Counts the PyTorch operations that are dispatched."""

    count = 0

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **(kwargs or {}))


class ReadCounter(TorchFunctionMode):
    """Counts the calls that make the host wait on a GPU: reads, and blocking copies of host data."""

    count = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _waits_for_device(func.__name__, args, kwargs):
            self.count += 1
        return func(*args, **kwargs)


def _waits_for_device(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name in ("__getitem__", "__setitem__"):
        indices = args[1] if isinstance(args[1], tuple) else [args[1]]
        return any(isinstance(index, list) or getattr(index, "dtype", None) is torch.bool for index in indices)
    return name in _READS or (name in ("tensor", "as_tensor") and "device" in kwargs)


@dataclass(frozen=True)
class RoundCost:
    """Holds means over the counted rounds."""

    num_operations: float
    num_reads: float
    draft_depth: float


def count_rounds(decoder: Decoder, batch_size: int, sampling: SamplingParams, num_rounds: int) -> RoundCost:
    """Prefills a batch, and counts the cost of its first rounds."""
    # No answer can come near its end in the counted rounds, so the batch stays full.
    max_new_tokens = (num_rounds + 2) * (AUTO.depth + 1)
    prompts = random_prompts(decoder.target, [_PROMPT_LENGTH] * batch_size)
    requests = [Request(prompt, max_new_tokens, sampling, seed=index) for index, prompt in enumerate(prompts)]
    operations = OperationCounter()
    reads = ReadCounter()

    decoder.policy.reset()
    with closing(decoder.run(requests, batch_size)) as decode_loop:
        # The loop yields every sequence once after its prefill, and once after each round.
        sequences = [next(decode_loop) for _ in range(batch_size)]
        with operations, reads:
            for _ in range(num_rounds * batch_size):
                next(decode_loop)

    depths = [round_.offered for sequence in sequences for round_ in sequence.to_output().rounds]
    return RoundCost(operations.count / num_rounds, reads.count / num_rounds, sum(depths) / len(depths))


def save_tokenizer(target: ModelRunner) -> None:
    """Gives the target a tokenizer, from which DSpark chooses its mask token."""
    vocabulary = {f"token{token_id}": token_id for token_id in range(target.vocab_size)}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="token0"))
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(target.source.folder)


def make_decoders(target: ModelRunner, folder: Path) -> dict[str, Decoder]:
    """Builds a plain decoder, and one for each drafter at each shape that it takes."""
    draft_model = make_random_model(folder, "tiny", "cpu", layer_kernel="stock", seed=1)
    proposers: dict[str, Proposer] = {"draft model": DraftModelProposer(draft_model)}
    for method_name in ("medusa", "eagle", "dspark"):
        module = make_untrained_drafter(method_name, target, vocab_size=target.vocab_size // 2)
        # Validation calibrates a drafter, as it does before every checkpoint. Medusa shapes its trees from that.
        trainer = make_trainer(method_name, module, target, ModelHiddenStates(target))
        trainer.validate(random_examples(target, count=2, prompt_length=8, answer_length=24), chain_length=3)
        proposers[method_name] = save_and_load(method_name, module, target, folder / method_name)

    decoders = {"plain": Decoder(target)}
    for name, proposer in proposers.items():
        for shape in _SHAPES:
            if proposer.drafts_trees or not shape.is_tree:
                decoders[f"{name}, {shape}"] = Decoder(target, proposer, shape, costs=_GPU_COSTS)
    return decoders


def make_row(name: str, decoder: Decoder, sampling_name: str, num_rounds: int) -> list[str]:
    # As with the eager run before a capture, whatever a drafter builds on first use is not counted.
    count_rounds(decoder, _SMALL_BATCH, _SAMPLINGS[sampling_name], num_rounds)

    small = count_rounds(decoder, _SMALL_BATCH, _SAMPLINGS[sampling_name], num_rounds)
    large = count_rounds(decoder, _LARGE_BATCH, _SAMPLINGS[sampling_name], num_rounds)
    return [
        name,
        sampling_name,
        f"{small.num_operations:.0f}",
        f"{large.num_operations:.0f}",
        f"{large.num_operations / small.num_operations:.2f}",
        # The adaptive policy may draft to other depths at the two sizes, which also changes the ratio.
        f"{small.draft_depth:.1f} and {large.draft_depth:.1f}",
        f"{max(small.num_reads, large.num_reads):g}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, help="rounds to count in each case")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        target = make_random_model(Path(folder), "tiny", "cpu", layer_kernel="stock")
        save_tokenizer(target)
        rows = [
            make_row(name, decoder, sampling_name, args.rounds)
            for name, decoder in make_decoders(target, Path(folder)).items()
            for sampling_name in _SAMPLINGS
        ]

    header = [
        "a round of",
        "sampling",
        f"operations at batch {_SMALL_BATCH}",
        f"at batch {_LARGE_BATCH}",
        "ratio",
        "mean draft depths",
        "device reads",
    ]
    print_table(CPU, header, rows)


if __name__ == "__main__":
    main()
