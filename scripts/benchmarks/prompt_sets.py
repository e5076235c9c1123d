"""Reads the prompts of the decoding benchmarks, as token ids."""

import json
from itertools import cycle
from pathlib import Path

from specalign.data.prompts import read_prompts, spread_over_categories
from specalign.data.settings import DatasetSpec
from specalign.data.tokenization import PromptEncoder
from specalign.target.chat import encode_chat
from specalign.target.runner import ModelRunner

_SUMMARY_PROMPT_LENGTHS = range(200, 400)
_INSTRUCTION_TOKENS = 60  # a request for a summary is looked for in this many tokens at the start of a prompt

_EDIT_INSTRUCTIONS = (
    "Add a comment above each step of this code",
    "Rename this function to `solve`",
    "Remove the docstring from this code",
    "Make this function raise a ValueError if an argument is None",
)


def read_prompt_file(path: Path | str, target: ModelRunner, limit: int | None = None) -> list[list[int]]:
    """Reads up to `limit` prompts, taking one from each of the file's categories in turn."""
    encoder = PromptEncoder(target.source.tokenizer, target.context_length)
    prompts = read_prompts(DatasetSpec.of(str(path)), encoder)
    return [prompt.token_ids for prompt in spread_over_categories(prompts, limit)]


def read_summary_prompts(path: Path, target: ModelRunner) -> list[list[int]]:
    """Reads the long prompts of a file that ask for a summary."""
    tokenizer = target.source.tokenizer
    long_prompts = [prompt for prompt in read_prompt_file(path, target) if len(prompt) in _SUMMARY_PROMPT_LENGTHS]
    return [prompt for prompt in long_prompts if "summar" in tokenizer.decode(prompt[:_INSTRUCTION_TOKENS]).lower()]


def read_edit_prompts(humaneval_path: Path, target: ModelRunner) -> list[list[int]]:
    """Turns each HumanEval solution into a request for a small edit, whose answer mostly copies the prompt."""
    lines = humaneval_path.read_text(encoding="utf-8").splitlines()

    prompts = []
    for line, instruction in zip(lines, cycle(_EDIT_INSTRUCTIONS)):
        problem = json.loads(line)
        code = (problem["prompt"] + problem["canonical_solution"]).strip()
        content = f"{instruction}. Reply with the whole code.\n\n```python\n{code}\n```"
        prompts.append(encode_chat(target.source.tokenizer, [{"role": "user", "content": content}]))
    return prompts
