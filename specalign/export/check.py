"""An export's check of itself: in a new process, its safetensors must draft what the checkpoint drafts.

The inputs are random, and the target is a stand-in, so the check costs little and needs no device.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from specalign.decoding.draft import Draft
from specalign.decoding.sampling import Sampler, SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.stored import StoredDrafter
from specalign.target.hidden_states import FINAL_LAYER_ID, HiddenStates
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource
from specalign.target.weightless import WeightlessTarget
from specalign.utils.errors import UserError, require
from specalign.utils.memory import release_memory
from specalign.utils.startup import main_command

_PROMPT_LENGTH, _NUM_ROUNDS, _DEPTH = 4, 6, 3


@torch.inference_mode()
def _drafts(folder: Path, target: ModelRunner) -> list[Draft]:
    proposer, generator = StoredDrafter.open(folder).load_unwarned(target), torch.Generator().manual_seed(0)

    def hidden_states(count: int) -> HiddenStates:
        widths = {
            layer_id: target.head.hidden_size if layer_id == FINAL_LAYER_ID else target.config.hidden_size
            for layer_id in proposer.aux_layer_ids
        }
        return {layer_id: torch.randn(count, width, generator=generator) for layer_id, width in widths.items()}

    text = torch.randint(target.vocab_size, [_PROMPT_LENGTH + _NUM_ROUNDS], generator=generator).tolist()
    # Sampled drafts carry their logits, which show a fault that leaves the best token in place.
    proposer.start(
        text[:_PROMPT_LENGTH], hidden_states(_PROMPT_LENGTH - 1), Sampler(SamplingParams(1.0), target.device, 0)
    )
    shape = DraftShape.chain(_DEPTH).at_most(proposer.max_depth)
    return [proposer.propose(text[: _PROMPT_LENGTH + done + 1], hidden_states(1), shape) for done in range(_NUM_ROUNDS)]


def _agree(a: Draft, b: Draft) -> bool:
    if a.logits is None or b.logits is None:
        return torch.equal(a.tokens, b.tokens)
    return torch.equal(a.tokens, b.tokens) and torch.allclose(a.logits, b.logits, rtol=1e-4, atol=1e-4)


def check(source: ModelSource, checkpoint: Path, layouts: Sequence[Path]) -> None:
    target = WeightlessTarget(source)
    expected = _drafts(checkpoint, target)
    for folder in layouts:
        release_memory()
        require(all(map(_agree, _drafts(folder, target), expected)), f"{folder} drafts otherwise than {checkpoint}.")


def check_in_new_process(source: ModelSource, checkpoint: Path, layouts: Sequence[Path]) -> None:
    target = [source.name, source.folder, source.adapter, source.trust_remote_code]
    request = json.dumps([target, checkpoint, layouts], default=str)
    # The same modules as this process has, wherever it found them.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(main_command(__name__, request), env=environment, capture_output=True, text=True)
    cause = result.stdout.strip() or f"Its process ended with status {result.returncode}.\n{result.stderr[-2000:]}"
    require(result.returncode == 0, cause)


def main(request: str) -> None:
    (name, folder, adapter, is_trusted), checkpoint, layouts = json.loads(request)
    source = ModelSource(name, Path(folder), adapter and Path(adapter), is_trusted)
    try:
        check(source, Path(checkpoint), [Path(layout) for layout in layouts])
    except UserError as error:
        print(error)
        sys.exit(1)
