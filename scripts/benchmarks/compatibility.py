"""Runs a tiny random model of each architecture through every stage, and prints the table of docs/compatibility.md.

With the environment variable VLLM, as for the tests, real vLLM also serves each one's export by its card's command.
"""

import argparse
import contextlib
import logging
import re
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch

from specalign import SpeculativeDecoder, UserError
from specalign.data.corpus import Corpus
from specalign.data.splits import TRAIN
from specalign.export import check
from specalign.target.layer_kinds import is_recurrent
from specalign.target.source import ModelSource

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
import architectures
import real_vllm
import runs
import tiny

PAGE = Path(__file__).parents[2] / "docs" / "compatibility.md"
_HEADER = "| Family | `model_type` | Trained and exported | Exact in our decoder | Real vLLM |\n|---|---|---|---|---|\n"

# The drafters learn these answers by heart, and are asked for longer ones. So drafts are both accepted and rejected.
_TRAINED_TOKENS = 12
_DECODED_TOKENS = 18
_SETTINGS = [
    "stage=all",
    f"generate.max_new_tokens={_TRAINED_TOKENS}",
    "train.max_steps=30",
    "train.learning_rate=3e-3",
    "train.num_checkpoints=1",
    "dspark.num_layers=1",
    "dspark.block_size=3",
    "eval.max_new_tokens=6",
    "eval.shapes=[]",
]


@dataclass
class Row:
    """Holds what one architecture did."""

    model_type: str
    refusal: str | None = None
    exported: list[str] = field(default_factory=list)
    shapes: str = ""
    in_vllm: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        cells = [", ".join(self.exported), self.shapes, "; ".join(self.in_vllm) or "not run"]
        if self.refusal:
            cells = [f"refused: it {self.refusal}", "", ""]
        return f"| {architectures.ARCHITECTURES[self.model_type].title} | `{self.model_type}` | {' | '.join(cells)} |"


def try_architecture(model_type: str, folder: Path, with_vllm: bool = False) -> Row:
    """Raises for anything but a success, or a refusal that comes before any work."""
    target = architectures.make_model(folder / "target", model_type, dtype=real_vllm.dtype_for(model_type))
    run = folder / "run"
    prompts = tiny.write_prompts(folder / "prompts.jsonl", count=6)
    try:
        tiny.command(f"run_dir={run}", f"target.model={target}", f"data.path={prompts}", *_SETTINGS)
    except UserError as error:
        if run.exists():
            raise
        return Row(model_type, refusal=str(error).removeprefix(f"{target} ({model_type}) "))

    assert runs.report(run)["audit"]["passed"]
    exports = sorted((run / "export").iterdir())
    examples = [example.prompt_ids for example in Corpus(run / "corpus").examples(TRAIN)[:4]]
    row = Row(model_type, exported=[export.name for export in exports])
    row.shapes = _check_exactness(target, exports, examples)

    if with_vllm:
        for export in exports:
            if export.name in ("eagle", "mtp"):
                row.in_vllm.append(f"{export.name}: {_serve(model_type, target, export, examples)}")
    return row


def _check_exactness(target: Path, exports: list[Path], prompts: list[list[int]]) -> str:
    """Compares greedy answers with transformers' own, alone and in a batch. Returns the draft shapes that ran."""
    reference = architectures.load_reference(target)
    expected = [tiny.reference_answer(reference, prompt, _DECODED_TOKENS) for prompt in prompts]

    takes_trees = not is_recurrent(ModelSource.find(str(target)).text_config)
    acceptance_rates = defaultdict(list)
    for export in exports:
        for shape in ["chain:3", "tree:6x3"] if takes_trees else ["chain:3"]:
            decoder = SpeculativeDecoder.from_pretrained(target, export, draft_shape=shape, device="cpu")
            alone = decoder.generate(prompts[0], max_new_tokens=_DECODED_TOKENS)
            batch = decoder.generate_batch(prompts, max_new_tokens=_DECODED_TOKENS)
            assert [result.token_ids for result in [alone, *batch]] == [expected[0], *expected], (export, shape)
            acceptance_rates[shape] += [result.acceptance_rate for result in batch]

    for shape, rates in acceptance_rates.items():
        assert any(0 < rate < 1 for rate in rates), f"No answer had both accepted and rejected drafts of {shape}."
    return "chains, trees" if takes_trees else "chains"


def _serve(model_type: str, target: Path, export: Path, prompts: list[list[int]]) -> str:
    """Says how vLLM's answers and rounds compare with our decoder's, or why it did not run."""
    if refusal := re.search(r"### vLLM\n\nNot supported: (.*)\.", (export / "README.md").read_text()):
        return f"refused, as {refusal[1]}"

    try:
        flags = real_vllm.flags_for(model_type)
        in_vllm, ours = real_vllm.answers_and_ours(target, export, prompts, _DECODED_TOKENS, flags)
    except UserError as error:
        print(error, file=sys.stderr)
        return "did not run on a CPU"

    if in_vllm == ours:
        return "same rounds"
    pairs = [(theirs, own) for theirs, own in zip(in_vllm, ours, strict=True) if theirs[0] == own[0]]
    dtype = str(real_vllm.dtype_for(model_type)).removeprefix("torch.")
    num_same = sum(theirs == own for theirs, own in pairs)
    return f"{len(pairs)} of {len(ours)} answers equal in {dtype}, {num_same} with the same rounds"


def write_page(rows: list[Row]) -> None:
    """Replaces these architectures' lines in the page's table, and keeps the others."""
    before, _, table = PAGE.read_text().partition(_HEADER)
    lines = {re.findall("`(.*?)`", line)[0]: line for line in table.splitlines()}
    lines |= {row.model_type: str(row) for row in rows}
    ordered = [f"{lines[model_type]}\n" for model_type in architectures.ARCHITECTURES if model_type in lines]
    PAGE.write_text(before + _HEADER + "".join(ordered))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=list(architectures.ARCHITECTURES))
    parser.add_argument("--write", action="store_true", help="update docs/compatibility.md")
    args = parser.parse_args()

    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    check.check_in_new_process = check.check  # saves seconds for each export

    print(_HEADER, end="")
    for model_type in args.model_types:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            row = try_architecture(model_type, Path(folder), with_vllm=bool(real_vllm.PROGRAM))
        print(row, flush=True)
        if args.write:
            write_page([row])


if __name__ == "__main__":
    main()
