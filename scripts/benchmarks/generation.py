"""The whole generate stage against transformers' batched `generate`, greedy, in fp32 on a CPU.

python scripts/benchmarks/generation.py --prompts prompts.jsonl

The prompts are those nearest the file's mean length. That is what a batch holds when the whole file is sorted by
length, so transformers is spared the padding that a small random sample would give it.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from benchmarking import print_table, share_machine
from transformers import AutoModelForCausalLM

from specalign.cli.compose import build_config
from specalign.data.corpus import Corpus
from specalign.data.prompts import read_prompts, stream_conversations
from specalign.data.settings import DatasetSpec
from specalign.data.splits import TEST, TRAIN, VALIDATION
from specalign.data.tokenization import PromptEncoder
from specalign.stages.pipeline import run_pipeline
from specalign.target.architecture import context_length
from specalign.target.chat import through_first_stop
from specalign.target.sizes import count_weights
from specalign.target.source import ModelSource

Work = Callable[[], list[list[int]]]


def with_specalign(target: str, folder: str, length: int) -> Work:
    """Its time includes loading the model, and writing the hidden states and the corpus."""
    settings = [f"target.model={target}", f"data.path={folder}/prompts.jsonl", f"generate.max_new_tokens={length}"]
    config = build_config(["stage=generate", f"run_dir={folder}/run", "target.device=cpu", "tracker=none", *settings])

    def work() -> list[list[int]]:
        run_pipeline(*config)
        corpus = Corpus(Path(folder) / "run" / "corpus")
        rows = sorted(
            (row for split in (TRAIN, VALIDATION, TEST) for row in corpus.examples(split)), key=lambda r: r.row_id
        )
        return [row.input_ids[len(row.prompt_ids) :] for row in rows]

    return work


def with_transformers(target: str, prompts: list[list[int]], length: int, batch_size: int) -> Work:
    source = ModelSource.find(target)
    model = AutoModelForCausalLM.from_pretrained(source.folder, dtype=torch.float32)

    def work() -> list[list[int]]:
        answers = []
        for start in range(0, len(prompts), batch_size):
            batch = {"input_ids": prompts[start : start + batch_size]}
            inputs = source.tokenizer.pad(batch, padding_side="left", return_tensors="pt")
            output = model.generate(**inputs, do_sample=False, max_new_tokens=length)[:, inputs.input_ids.shape[1] :]
            answers += [through_first_stop(answer, source.stop_ids) for answer in output.tolist()]
        return answers

    return work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--num-prompts", type=int, default=128)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 64, 128], help="those of transformers")
    args = parser.parse_args()

    source, dataset_spec = ModelSource.find(args.target), DatasetSpec.of(args.prompts)
    encoded = read_prompts(dataset_spec, PromptEncoder(source.tokenizer, context_length(source.text_config)))
    mean = statistics.mean(len(prompt.token_ids) for prompt in encoded)
    chosen = sorted(encoded, key=lambda prompt: abs(len(prompt.token_ids) - mean))[: args.num_prompts]
    chosen.sort(key=lambda prompt: len(prompt.token_ids))
    prompts, messages = (
        [prompt.token_ids for prompt in chosen],
        {c.row_id: c.messages for c in stream_conversations(dataset_spec)},
    )
    with tempfile.TemporaryDirectory() as folder:
        lines = (json.dumps({"messages": messages[prompt.row_id]}) + "\n" for prompt in chosen)
        Path(folder, "prompts.jsonl").write_text("".join(lines))
        setups = {"specalign": partial(with_specalign, args.target, folder, args.max_new_tokens)}
        for size in args.batch_sizes:
            setups[f"transformers, batch {size}"] = partial(
                with_transformers, args.target, prompts, args.max_new_tokens, size
            )
        results = share_machine(setups)

    (ours, _, flops), table = results["specalign"], []
    speeds = {name: sum(map(len, answers)) / seconds for name, (answers, seconds, _) in results.items()}
    for name, finish in results.items():
        equal = f"{sum(a == b for a, b in zip(finish.result, ours, strict=True))} of {len(ours)}"
        table.append([name, finish.machine, f"{speeds[name]:.1f}", f"{speeds['specalign'] / speeds[name]:.2f}", equal])
    header = ["", "the machine", "answer tokens/s", "specalign's lead", "answers equal to specalign's"]
    print_table(torch.device("cpu"), header, table)
    counts, num_tokens = count_weights(source), sum(map(len, ours))
    num_read = num_tokens + sum(map(len, prompts)) - len(prompts)
    operations = 2 * (counts.layers * num_read + (counts.head or counts.embedding) * num_tokens)
    print(
        f"Prompts of {len(prompts[0])} to {len(prompts[-1])} tokens; answers of {num_tokens / len(ours):.0f} on average"
    )
    print(f"Limit with no prefix shared: {num_tokens * flops / operations:.1f} tokens/s, at {flops / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
