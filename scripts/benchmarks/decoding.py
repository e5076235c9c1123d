"""Times greedy decoding in specalign and in transformers, interleaved prompt by prompt. Speeds exclude the prefill.

python scripts/benchmarks/decoding.py --prompts question.jsonl
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from benchmarking import count_weights_per_pass, format_estimate, format_matches, measure_bandwidth, print_table
from prompt_sets import read_prompt_file
from tqdm import tqdm
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.generation import BaseStreamer

from specalign.decoding.defaults import default_repetition_penalty
from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import AUTO, DraftShape
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.figures import speed_ratio
from specalign.evaluation.metrics import bootstrap
from specalign.evaluation.timing import rotated_order, without_captures
from specalign.target.hub import locate
from specalign.target.placement import Placement, stored_dtype
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource

SPEED_BASELINE = "specalign, plain"
ANSWER_BASELINE = "transformers fp32, plain"

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_WARM_UP_TOKENS = 8  # in the warm-up's prompt, and in its answer


@dataclass(frozen=True)
class TimedAnswer:
    """Holds an answer, with counts and a time that leave out the target's first forward pass."""

    token_ids: list[int]
    num_decode_tokens: int
    num_rounds: int  # forward passes of the target
    decode_seconds: float


# Takes a prompt and `max_new_tokens`.
Generate = Callable[[list[int], int], TimedAnswer]


class TimingStreamer(BaseStreamer):
    """Records each chunk that transformers streams: first the prompt, then the new tokens of each target pass."""

    def __init__(self) -> None:
        self.token_counts: list[int] = []
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.token_counts.append(tokens.numel())
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate_with_transformers(
    model: PreTrainedModel, draft_model: PreTrainedModel | None, prompt: list[int], max_new_tokens: int
) -> TimedAnswer:
    """Answers a prompt with `generate`, by assisted generation if there is a draft model."""
    streamer = TimingStreamer()
    input_ids = torch.tensor([prompt], device=model.device)
    output_ids = model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        do_sample=False,
        max_new_tokens=max_new_tokens,
        assistant_model=draft_model,
        streamer=streamer,
    )

    # Chunk 0 is the prompt, and chunk 1 comes from the prefill.
    tokens_by_round = streamer.token_counts[2:]
    return TimedAnswer(
        token_ids=output_ids[0, len(prompt) :].tolist(),
        num_decode_tokens=sum(tokens_by_round),
        num_rounds=len(tokens_by_round),
        decode_seconds=streamer.times[-1] - streamer.times[1],
    )


def generate_with_specalign(decoder: Decoder, prompt: list[int], max_new_tokens: int) -> TimedAnswer:
    """Answers a prompt with the repetition penalty that transformers also applies."""
    source = decoder.target.source
    sampling = SamplingParams(repetition_penalty=default_repetition_penalty(source))
    output = without_captures(partial(decoder.decode, prompt, max_new_tokens, sampling, source.stop_ids))
    return TimedAnswer(
        token_ids=output.token_ids,
        num_decode_tokens=len(output.token_ids) - 1,
        num_rounds=len(output.rounds),
        decode_seconds=output.decode_seconds,
    )


def make_candidates(plain_decoder: Decoder, args: argparse.Namespace) -> dict[str, Generate]:
    """Loads everything that is timed, under the name of its row in the table."""
    target = plain_decoder.target
    candidates: dict[str, Generate] = {SPEED_BASELINE: partial(generate_with_specalign, plain_decoder)}

    draft_folder = locate(args.draft)
    for label, folder in {"untrained": draft_folder, "trained": args.trained}.items():
        if folder:
            proposer = StoredDrafter.open(folder).load(target)
            for shape in args.shapes:
                decoder = Decoder(target, proposer, shape)
                candidates[f"specalign, {label}, {shape}"] = partial(generate_with_specalign, decoder)

    for dtype_name in args.transformers:
        dtype = _DTYPES[dtype_name]
        model = AutoModelForCausalLM.from_pretrained(target.source.folder, dtype=dtype).to(target.device)
        draft_model = AutoModelForCausalLM.from_pretrained(draft_folder, dtype=dtype).to(target.device)
        candidates[f"transformers {dtype_name}, plain"] = partial(generate_with_transformers, model, None)
        candidates[f"transformers {dtype_name}, assisted"] = partial(generate_with_transformers, model, draft_model)
    return candidates


def tokens_per_second(answers: Sequence[TimedAnswer]) -> float:
    return sum(answer.num_decode_tokens for answer in answers) / sum(answer.decode_seconds for answer in answers)


def print_results(device: torch.device, answers_by_candidate: dict[str, list[TimedAnswer]]) -> None:
    """Prints each candidate's speed against specalign's plain decoding, and how many of its answers are as expected."""
    baseline_tokens = [answer.num_decode_tokens for answer in answers_by_candidate[SPEED_BASELINE]]
    baseline_seconds = [answer.decode_seconds for answer in answers_by_candidate[SPEED_BASELINE]]
    reference = ANSWER_BASELINE if ANSWER_BASELINE in answers_by_candidate else SPEED_BASELINE
    expected_token_ids = [answer.token_ids for answer in answers_by_candidate[reference]]

    rows = []
    for name, answers in answers_by_candidate.items():
        tokens = [answer.num_decode_tokens for answer in answers]
        seconds = [answer.decode_seconds for answer in answers]
        speedup = bootstrap(speed_ratio, tokens, seconds, baseline_tokens, baseline_seconds)
        accepted_length = sum(tokens) / sum(answer.num_rounds for answer in answers)
        rows.append(
            [
                name,
                f"{tokens_per_second(answers):.1f}",
                format_estimate(speedup),
                f"{accepted_length:.2f}",
                format_matches([answer.token_ids for answer in answers], expected_token_ids),
            ]
        )

    header = ["decoder", "tokens/s", "against our plain [95%]", "accepted length", f"answers equal to {reference}"]
    print_table(device, header, rows)


def print_bandwidth_limit(target: ModelRunner, plain_answers: Sequence[TimedAnswer], bandwidth: float) -> None:
    """Prints the speed that plain decoding would have if a step took only the time to read the weights."""
    weight_bytes = count_weights_per_pass(target) * stored_dtype(target.source).itemsize
    limit = bandwidth / weight_bytes
    share = tokens_per_second(plain_answers) / limit
    print(f"Limit for plain decoding: {limit:.1f} tokens/s, at {bandwidth / 1e9:.1f} GB/s. Ours is at {share:.0%}.")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", required=True, help="a file of prompts, such as MT-Bench's question.jsonl")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--num-prompts", type=int, default=4)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--trained", type=Path, help="a checkpoint or an export, which is timed too")
    parser.add_argument("--shapes", type=DraftShape.parse, nargs="+", default=[DraftShape.chain(3), AUTO])
    parser.add_argument("--transformers", nargs="*", choices=_DTYPES, default=list(_DTYPES), help="its dtypes")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    source = ModelSource.find(args.target)
    target = ModelRunner.load(source, replace(Placement.choose(source), compresses_drafters=True))
    prompts = read_prompt_file(args.prompts, target, limit=args.num_prompts)

    plain_decoder = Decoder(target)
    candidates = make_candidates(plain_decoder, args)
    for generate in candidates.values():
        generate(prompts[0][-_WARM_UP_TOKENS:], _WARM_UP_TOKENS)

    names = list(candidates)
    answers: dict[str, list[TimedAnswer]] = {name: [] for name in names}
    bandwidths = []
    for prompt_index, prompt in enumerate(tqdm(prompts, unit="prompt")):
        for index in rotated_order(len(names), first=-prompt_index):
            name = names[index]
            bandwidths.append(measure_bandwidth(target.device))
            answers[name].append(candidates[name](prompt, args.max_new_tokens))

    print_results(target.device, answers)
    print(plain_decoder.kernel_path)
    print_bandwidth_limit(target, answers[SPEED_BASELINE], statistics.mean(bandwidths))


if __name__ == "__main__":
    main()
