"""Greedy decoding with specalign and with transformers, taking turns prompt by prompt. Prefill is excluded.

python scripts/benchmarks/decoding.py --prompts question.jsonl
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from benchmarking import bandwidth, print_table, weights_read
from tqdm import tqdm
from transformers import AutoModelForCausalLM
from transformers.generation import BaseStreamer

from specalign.data.prompts import read_prompts, spread_over_categories
from specalign.data.settings import DatasetSpec
from specalign.data.tokenization import PromptEncoder
from specalign.decoding.defaults import default_repetition_penalty
from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.metrics import bootstrap
from specalign.evaluation.timing import without_captures
from specalign.target.hub import locate
from specalign.target.placement import Placement, stored_dtype
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource

# The answer; then the tokens, the target passes and the seconds after the first pass.
Timed = tuple[list[int], int, int, float]


class Stopwatch(BaseStreamer):
    """transformers streams the prompt, and then the tokens of each target pass."""

    def __init__(self) -> None:
        self.events: list[tuple[int, float]] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.events.append((tokens.numel(), time.perf_counter()))

    def end(self) -> None:
        pass


def run_transformers(model: Any, assistant: Any, prompt: list[int], length: int) -> Timed:
    watch, ids = Stopwatch(), torch.tensor([prompt], device=model.device)
    options = {"do_sample": False, "max_new_tokens": length, "assistant_model": assistant, "streamer": watch}
    answer = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()
    later = watch.events[2:]
    return answer, sum(count for count, _ in later), len(later), watch.events[-1][1] - watch.events[1][1]


def run_specalign(decoder: Decoder, prompt: list[int], length: int) -> Timed:
    source = decoder.target.source
    sampling = SamplingParams(repetition_penalty=default_repetition_penalty(source))
    decoded = without_captures(partial(decoder.decode, prompt, length, sampling, source.stop_ids))
    return decoded.token_ids, len(decoded.token_ids) - 1, len(decoded.rounds), decoded.decode_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", required=True, help="a file of prompts, such as MT-Bench's question.jsonl")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--num-prompts", type=int, default=4)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--chains", type=int, nargs="+", default=[3, 5])
    args = parser.parse_args()

    source, draft = ModelSource.find(args.target), locate(args.draft)
    target = ModelRunner.load(source, Placement.choose(source))
    encoded = read_prompts(DatasetSpec.of(args.prompts), PromptEncoder(source.tokenizer, target.context_length))
    prompts = [prompt.token_ids for prompt in spread_over_categories(encoded, args.num_prompts)]
    plain, proposer = Decoder(target), StoredDrafter.open(draft).load(target)
    contenders: dict[str, Callable[[list[int], int], Timed]] = {"specalign, plain": partial(run_specalign, plain)}
    for length in args.chains:
        decoder = Decoder(target, proposer, DraftShape.chain(length))
        contenders[f"specalign, chain of {length}"] = partial(run_specalign, decoder)
    for label, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        model, assistant = (
            AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(target.device)
            for folder in (source.folder, draft)
        )
        contenders[f"transformers {label}, plain"] = partial(run_transformers, model, None)
        contenders[f"transformers {label}, assisted"] = partial(run_transformers, model, assistant)

    names = list(contenders)
    runs: dict[str, list[Timed]] = {name: [] for name in names}
    for run in contenders.values():
        run(prompts[0][-8:], 8)
    bandwidths, table = [], []
    for index, prompt in enumerate(tqdm(prompts, unit="prompt")):
        for name in np.roll(names, index).tolist():
            bandwidths.append(bandwidth(target.device))
            runs[name].append(contenders[name](prompt, args.max_new_tokens))

    _, plain_tokens, _, plain_seconds = zip(*runs[names[0]], strict=True)
    expected = [answer for answer, *_ in runs["transformers fp32, plain"]]
    for name in names:
        answers, tokens, passes, seconds = zip(*runs[name], strict=True)
        ratio, interval = bootstrap(lambda a, b, c, d: a / b / (c / d), tokens, seconds, plain_tokens, plain_seconds)
        bounds = f" [{interval[0]:.2f}, {interval[1]:.2f}]" if interval else ""
        equal = sum(ours == theirs for ours, theirs in zip(answers, expected, strict=True))
        speed, length = sum(tokens) / sum(seconds), sum(tokens) / sum(passes)
        table.append([name, f"{speed:.1f}", f"{ratio:.2f}{bounds}", f"{length:.2f}", f"{equal} of {len(prompts)}"])
    header = ["decoder", "tokens/s", "against our plain [95%]", "accepted length", "answers equal to transformers fp32"]
    print_table(target.device, header, table)
    num_bytes, rate = weights_read(target) * stored_dtype(source).itemsize, np.mean(bandwidths)
    share = sum(plain_tokens) / sum(plain_seconds) * num_bytes / rate
    print(plain.kernel_path)
    print(
        f"Limit for plain decoding: {rate / num_bytes:.1f} tokens/s, at {rate / 1e9:.1f} GB/s. Ours is at {share:.0%}."
    )


if __name__ == "__main__":
    main()
