"""Decoding with and without CUDA graphs, on random weights in the shapes of Llama-3.1-8B and Llama-3.2-1B.

A random draft is never accepted, so its row gives the cost of a round and no speedup. No GPU has run this yet.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
from benchmarking import bandwidth, print_table, weights_read
from transformers import AutoModelForCausalLM, LlamaConfig

from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.common.draft_model_proposer import DraftModelProposer
from specalign.evaluation.timing import benchmark_interleaved
from specalign.target.placement import Placement
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource

SHAPES = {"8b": (4096, 14336, 32, 128256), "1b": (2048, 8192, 16, 128256), "tiny": (128, 64, 2, 300)}


def random_model(folder: Path, shape: str, device: str, layers: str) -> ModelRunner:
    width, inner, depth, vocab = SHAPES[shape]
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth, "vocab_size": vocab}
    LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, dtype="bfloat16").save_pretrained(
        folder / shape
    )
    source = ModelSource(shape, folder / shape)
    placement = Placement.choose(source, device, linear="stock", layers=layers)
    torch.manual_seed(0)
    with placement.device:
        model = AutoModelForCausalLM.from_config(source.config, dtype=placement.dtype).eval().requires_grad_(False)
    # As in a trained model, each layer changes the state only a little, so 16-bit rounding does not grow with depth.
    for layer in model.model.layers:
        for projection in (layer.self_attn.o_proj, layer.mlp.down_proj):
            projection.weight *= 1e-3
    return ModelRunner.for_inference(model, source, placement)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--target", default="8b", choices=SHAPES)
    parser.add_argument("--draft", default="1b", choices=SHAPES)
    parser.add_argument("--num-prompts", type=int, default=3)
    parser.add_argument("--max-new-tokens", type=int, default=96)
    args = parser.parse_args()

    decoders = {}
    with tempfile.TemporaryDirectory() as folder:
        for layers in ("stock", "compiled"):
            target, draft = (random_model(Path(folder), s, args.device, layers) for s in (args.target, args.draft))
            decoders[f"{layers}, plain"] = Decoder(target)
            decoders[f"{layers}, chain of 3"] = Decoder(target, DraftModelProposer(draft), DraftShape.chain(3))
        target_bytes, draft_bytes = (weights_read(m) * m.placement.dtype.itemsize for m in (target, draft))
    prompts = torch.randint(target.vocab_size, (args.num_prompts, 128)).tolist()
    run = partial(
        benchmark_interleaved,
        list(decoders.values()),
        max_new_tokens=args.max_new_tokens,
        sampling=SamplingParams(),
        stop_ids=(),
        seed=0,
    )
    # Stock attention may plan a kernel for each new length of the cache.
    run(prompts[:1], title="warm up")
    before, outputs = bandwidth(target.device), run(prompts, title="decode")
    limit, table = statistics.mean([before, bandwidth(target.device)]), []
    for (name, decoder), answers in zip(decoders.items(), outputs, strict=True):
        rounds = [round_ for answer in answers for round_ in answer.rounds]
        spent = sum(answer.decode_seconds for answer in answers)
        least = sum(target_bytes + round_.offered * draft_bytes for round_ in rounds) / limit
        table.append([name, f"{1e3 * spent / len(rounds):.2f}", f"{least / spent:.0%}", decoder.kernel_path["verify"]])
    print_table(target.device, ["layers", "ms a round", f"of the limit at {limit / 1e9:.0f} GB/s", "verify"], table)


if __name__ == "__main__":
    main()
