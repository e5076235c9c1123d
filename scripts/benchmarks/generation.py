"""Times the whole generate stage against transformers' batched `generate`, greedy, in fp32 on a CPU.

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
from benchmarking import CPU, count_head_weights, format_gflops, format_matches, print_table
from time_slicing import TaskResult, run_time_sliced
from transformers import AutoModelForCausalLM

from specalign.cli.compose import compose_command
from specalign.data.corpus import Corpus
from specalign.data.prompts import Prompt, read_prompts, stream_conversations
from specalign.data.settings import DatasetSpec
from specalign.data.splits import TEST, TRAIN, VALIDATION
from specalign.data.tokenization import PromptEncoder
from specalign.stages.pipeline import run_pipeline
from specalign.target.architecture import context_length
from specalign.target.chat import through_first_stop
from specalign.target.sizes import count_weights
from specalign.target.source import ModelSource

SPECALIGN = "specalign"  # its row in the table

Answers = list[list[int]]  # token ids, in the order of the prompts


def prepare_specalign(target: str, prompts_file: Path, run_dir: Path, max_new_tokens: int) -> Callable[[], Answers]:
    """Builds only the config. So the time includes loading the model, and writing the hidden states and the corpus."""
    overrides = [
        "stage=generate",
        f"run_dir={run_dir}",
        "target.device=cpu",
        "tracker=none",
        f"target.model={target}",
        f"data.path={prompts_file}",
        f"generate.max_new_tokens={max_new_tokens}",
    ]
    composed = compose_command(overrides)

    def generate() -> Answers:
        run_pipeline(composed)

        corpus = Corpus(run_dir / "corpus")
        examples = [example for split in (TRAIN, VALIDATION, TEST) for example in corpus.examples(split)]
        examples.sort(key=lambda example: example.row_id)
        return [example.input_ids[len(example.prompt_ids) :] for example in examples]

    return generate


def prepare_transformers(
    target: str, prompts: list[list[int]], max_new_tokens: int, batch_size: int
) -> Callable[[], Answers]:
    """Loads the model, and returns a function that answers the prompts in left-padded batches."""
    source = ModelSource.find(target)
    model = AutoModelForCausalLM.from_pretrained(source.folder, dtype=torch.float32)

    def generate() -> Answers:
        answers = []
        for start in range(0, len(prompts), batch_size):
            batch = {"input_ids": prompts[start : start + batch_size]}
            inputs = source.tokenizer.pad(batch, padding_side="left", return_tensors="pt")
            output_ids = model.generate(**inputs, do_sample=False, max_new_tokens=max_new_tokens)

            padded_answers = output_ids[:, inputs.input_ids.shape[1] :].tolist()
            answers += [through_first_stop(answer, source.stop_ids) for answer in padded_answers]
        return answers

    return generate


def select_prompts(dataset: DatasetSpec, source: ModelSource, count: int) -> list[Prompt]:
    """Returns the `count` prompts whose lengths are nearest the mean, shortest first."""
    encoder = PromptEncoder(source.tokenizer, context_length(source.text_config))
    prompts = read_prompts(dataset, encoder)
    mean_length = statistics.mean(len(prompt.token_ids) for prompt in prompts)

    nearest = sorted(prompts, key=lambda prompt: abs(len(prompt.token_ids) - mean_length))[:count]
    return sorted(nearest, key=lambda prompt: len(prompt.token_ids))


def write_conversations(path: Path, prompts: list[Prompt], dataset: DatasetSpec) -> None:
    """Writes the messages of these prompts to a file that the generate stage can read."""
    messages_by_id = {conversation.row_id: conversation.messages for conversation in stream_conversations(dataset)}
    lines = [json.dumps({"messages": messages_by_id[prompt.row_id]}) + "\n" for prompt in prompts]
    path.write_text("".join(lines))


def count_tokens(sequences: list[list[int]]) -> int:
    return sum(len(token_ids) for token_ids in sequences)


def print_results(results: dict[str, TaskResult[Answers]]) -> None:
    """Prints each speed, and compares it and the answers with specalign's."""
    speeds = {name: count_tokens(result.output) / result.seconds for name, result in results.items()}

    rows = []
    for name, result in results.items():
        rows.append(
            [
                name,
                format_gflops(result.flops),
                f"{speeds[name]:.1f}",
                f"{speeds[SPECALIGN] / speeds[name]:.2f}",
                format_matches(result.output, results[SPECALIGN].output),
            ]
        )
    print_table(CPU, ["", "the machine", "answer tokens/s", "specalign's lead", "answers equal to specalign's"], rows)


def print_compute_limit(source: ModelSource, prompts: list[list[int]], result: TaskResult[Answers]) -> None:
    """Prints the lengths, and the speed that generation would have if it took only the time of its matrix products."""
    num_answer_tokens = count_tokens(result.output)
    mean_answer_length = num_answer_tokens / len(result.output)
    print(f"Prompts of {len(prompts[0])} to {len(prompts[-1])} tokens; answers of {mean_answer_length:.0f} on average")

    # The layers run on every token but the last of each answer. The LM head runs once for each answer token.
    counts = count_weights(source)
    num_input_tokens = count_tokens(prompts) + num_answer_tokens - len(prompts)
    num_operations = 2 * (counts.layers * num_input_tokens + count_head_weights(counts) * num_answer_tokens)
    limit = num_answer_tokens * result.flops / num_operations
    print(f"Limit with no prefix shared: {limit:.1f} tokens/s, at {format_gflops(result.flops)}")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--num-prompts", type=int, default=128)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 64, 128], help="for transformers only")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    source = ModelSource.find(args.target)
    dataset = DatasetSpec.of(args.prompts)
    prompts = select_prompts(dataset, source, args.num_prompts)
    prompt_ids = [prompt.token_ids for prompt in prompts]

    with tempfile.TemporaryDirectory() as folder:
        prompts_file = Path(folder) / "prompts.jsonl"
        run_dir = Path(folder) / "run"
        write_conversations(prompts_file, prompts, dataset)

        tasks = {SPECALIGN: partial(prepare_specalign, args.target, prompts_file, run_dir, args.max_new_tokens)}
        for batch_size in args.batch_sizes:
            prepare = partial(prepare_transformers, args.target, prompt_ids, args.max_new_tokens, batch_size)
            tasks[f"transformers, batch {batch_size}"] = prepare
        results = run_time_sliced(tasks)

    print_results(results)
    print_compute_limit(source, prompt_ids, results[SPECALIGN])


if __name__ == "__main__":
    main()
