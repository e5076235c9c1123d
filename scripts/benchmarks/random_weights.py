"""Times decoding with and without CUDA graphs, on random weights in the sizes of Llama-3.1-8B and Llama-3.2-1B.

A random draft is never accepted, so the table gives the cost of a round and no speedup. No GPU has run this yet.
"""

import argparse
import statistics
import tempfile
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from benchmarking import count_weights_per_pass, measure_bandwidth, print_table
from transformers import AutoModelForCausalLM, LlamaConfig

from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.common.draft_model_proposer import DraftModelProposer
from specalign.evaluation.timing import benchmark_interleaved
from specalign.target.placement import Placement
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource

_PROMPT_LENGTH = 128
_CHAIN_LENGTH = 3


@dataclass(frozen=True)
class ModelSize:
    """Holds the arguments of `LlamaConfig` that differ between the models."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    vocab_size: int


MODEL_SIZES = {
    "8b": ModelSize(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, vocab_size=128256),
    "1b": ModelSize(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, vocab_size=128256),
    "tiny": ModelSize(hidden_size=128, intermediate_size=64, num_hidden_layers=2, vocab_size=300),
}


def make_random_model(folder: Path, size_name: str, device: str, layer_kernel: str) -> ModelRunner:
    """Creates a Llama with random weights on the device. Only its config is written to `folder`."""
    size = MODEL_SIZES[size_name]
    config = LlamaConfig(**asdict(size), num_attention_heads=32, num_key_value_heads=8, dtype="bfloat16")
    config.save_pretrained(folder / size_name)
    source = ModelSource(size_name, folder / size_name)
    placement = Placement.choose(source, device, linear="stock", layers=layer_kernel)

    torch.manual_seed(0)
    with placement.device:
        model = AutoModelForCausalLM.from_config(source.config, dtype=placement.dtype)
    model.eval().requires_grad_(False)

    # As in a trained model, each layer changes the hidden state only a little, so rounding does not grow with depth.
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight *= 1e-3
        layer.mlp.down_proj.weight *= 1e-3
    return ModelRunner.for_inference(model, source, placement)


def bytes_per_pass(model: ModelRunner) -> int:
    return count_weights_per_pass(model) * model.placement.dtype.itemsize


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--target", default="8b", choices=MODEL_SIZES)
    parser.add_argument("--draft", default="1b", choices=MODEL_SIZES)
    parser.add_argument("--num-prompts", type=int, default=3)
    parser.add_argument("--max-new-tokens", type=int, default=96)
    return parser.parse_args()


def main() -> None:
    args = parse_args()

    decoders = {}
    chain = DraftShape.chain(_CHAIN_LENGTH)
    with tempfile.TemporaryDirectory() as folder:
        for layer_kernel in ("stock", "compiled"):
            target = make_random_model(Path(folder), args.target, args.device, layer_kernel)
            draft_model = make_random_model(Path(folder), args.draft, args.device, layer_kernel)
            decoders[f"{layer_kernel}, plain"] = Decoder(target)
            proposer = DraftModelProposer(draft_model)
            decoders[f"{layer_kernel}, chain of {_CHAIN_LENGTH}"] = Decoder(target, proposer, chain)
        target_bytes = bytes_per_pass(target)
        draft_bytes = bytes_per_pass(draft_model)

    prompts = torch.randint(target.vocab_size, (args.num_prompts, _PROMPT_LENGTH)).tolist()
    decode = partial(
        benchmark_interleaved,
        list(decoders.values()),
        max_new_tokens=args.max_new_tokens,
        sampling=SamplingParams(),
        stop_ids=(),
        seed=0,
    )

    # Warm up on a whole answer, since stock attention may plan a kernel for each new length of the KV cache.
    decode(prompts[:1], title="warm up")

    bandwidth_before = measure_bandwidth(target.device)
    outputs_by_decoder = decode(prompts, title="decode")
    bandwidth_after = measure_bandwidth(target.device)
    bandwidth = statistics.mean([bandwidth_before, bandwidth_after])

    rows = []
    for (name, decoder), outputs in zip(decoders.items(), outputs_by_decoder, strict=True):
        rounds = [round_ for output in outputs for round_ in output.rounds]
        seconds = sum(output.decode_seconds for output in outputs)
        milliseconds_per_round = 1e3 * seconds / len(rounds)

        # A round reads the target's weights once, and the draft model's once for each drafted token.
        bytes_read = sum(target_bytes + round_.offered * draft_bytes for round_ in rounds)
        share_of_limit = bytes_read / bandwidth / seconds
        rows.append([name, f"{milliseconds_per_round:.2f}", f"{share_of_limit:.0%}", decoder.kernel_path["verify"]])

    print_table(target.device, ["layers", "ms a round", f"of the limit at {bandwidth / 1e9:.0f} GB/s", "verify"], rows)


if __name__ == "__main__":
    main()
