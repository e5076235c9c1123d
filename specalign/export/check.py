"""Checks an export in a new process: its safetensors must draft exactly what the checkpoint drafts.

The inputs are random and the target's layers are never loaded, so the check costs little and needs no GPU. Each config
is also loaded as engines load it.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING, AutoConfig

from specalign.decoding.draft import Draft
from specalign.decoding.known_texts import KnownTexts
from specalign.decoding.request import Request
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.registry import get_method
from specalign.drafters.stored import StoredDrafter
from specalign.engines.support import Supported
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource
from specalign.target.weightless import WeightlessTarget
from specalign.utils.errors import UserError, require
from specalign.utils.memory import release_memory
from specalign.utils.startup import main_command

_PROMPT_LENGTH = 4
_NUM_ROUNDS = 6
_CHAIN_LENGTH = 3
_LOGIT_TOLERANCE = 1e-4  # both relative and absolute
_QUOTED_CHARACTERS = 2000  # of the new process's stderr, if it crashes


def check(source: ModelSource, checkpoint: Path, layouts: Sequence[Path]) -> None:
    """Raises a `UserError` unless the drafter in each folder of `layouts` gives the checkpoint's drafts."""
    for folder in layouts:
        _require_readable_config(folder, source)

    method = get_method(StoredDrafter.open(checkpoint).method)
    if all(method.has_same_weights(checkpoint, folder, source) for folder in layouts):
        return

    target = WeightlessTarget(source)
    expected = _draft_on_random_inputs(checkpoint, target)
    for folder in layouts:
        release_memory()
        drafts = _draft_on_random_inputs(folder, target)
        require(all(map(_are_equal, drafts, expected)), f"{folder} drafts differently from {checkpoint}.")


def _require_readable_config(folder: Path, source: ModelSource) -> None:
    """Loads a layout's config as vLLM and SGLang do, if either is to serve the drafter."""
    stored = StoredDrafter.open(folder)
    if stored.is_published or stored.config.get("model_type") not in CONFIG_MAPPING:
        return  # the engines have config classes of their own for these

    support = stored.engine_support(source)
    if any(isinstance(support.get(engine), Supported) for engine in ("vllm", "sglang")):
        try:
            AutoConfig.from_pretrained(folder, trust_remote_code=source.trust_remote_code)
        except Exception as error:  # config classes raise many types of validation error
            raise UserError(f"Engines could not read the config of {folder}: {' '.join(str(error).split())}") from error


def check_in_new_process(source: ModelSource, checkpoint: Path, layouts: Sequence[Path]) -> None:
    """Runs `check` in a new process, so that it can rely on nothing but the files."""
    request = {
        "name": source.name,
        "folder": source.folder,
        "adapter": source.adapter,
        "trust_remote_code": source.trust_remote_code,
        "checkpoint": checkpoint,
        "layouts": layouts,
    }
    command = main_command(__name__, json.dumps(request, default=str))
    # PYTHONPATH gives it the same modules as this process has, wherever they were found.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)

    if process.returncode != 0:
        crash = f"Its process ended with status {process.returncode}.\n{process.stderr[-_QUOTED_CHARACTERS:]}"
        raise UserError(process.stdout.strip() or crash)


def main(request_json: str) -> None:
    """Runs in the new process. A failed check prints its message and exits with status 1."""
    request = json.loads(request_json)
    adapter = Path(request["adapter"]) if request["adapter"] else None
    source = ModelSource(request["name"], Path(request["folder"]), adapter, request["trust_remote_code"])
    try:
        check(source, Path(request["checkpoint"]), [Path(layout) for layout in request["layouts"]])
    except UserError as error:
        print(error)
        sys.exit(1)


@torch.inference_mode()
def _draft_on_random_inputs(folder: Path, target: ModelRunner) -> list[Draft]:
    """Loads a drafter, and drafts a few rounds on tokens and hidden states from a fixed seed."""
    proposer = StoredDrafter.open(folder).load_without_warning(target)
    generator = torch.Generator().manual_seed(0)

    text = torch.randint(target.vocab_size, [_PROMPT_LENGTH + _NUM_ROUNDS], generator=generator).tolist()
    hidden_states = {}
    for layer_id in dict.fromkeys(proposer.aux_layer_ids):
        width = target.head.hidden_size if layer_id == FINAL_LAYER_ID else target.config.hidden_size
        hidden_states[layer_id] = torch.randn(len(text), width, generator=generator)

    shape = DraftShape.chain(_CHAIN_LENGTH).at_most(proposer.max_depth)
    # Sampled drafts carry their logits, which show even a fault that leaves the best token in place.
    sampling = SamplingParams(temperature=1.0)
    request = Request(text[:_PROMPT_LENGTH], _NUM_ROUNDS + _CHAIN_LENGTH + 1, sampling, seed=0)
    known = KnownTexts(target, proposer, [request], [text], [hidden_states], shape)

    drafts = [known.draft(known.sequences, shape)]
    for token in text[_PROMPT_LENGTH + 1 :]:
        known.sequences[0].append_tokens([token])
        drafts.append(known.draft(known.sequences, shape))
    return drafts


def _are_equal(draft: Draft, expected: Draft) -> bool:
    if not torch.equal(draft.tokens, expected.tokens):
        return False
    if draft.logits is None or expected.logits is None:
        return True
    return torch.allclose(draft.logits, expected.logits, rtol=_LOGIT_TOLERANCE, atol=_LOGIT_TOLERANCE)
