"""Loads a draft model for decoding, from a checkpoint, an export or any plain model."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from specalign.drafters.common.alignment import VocabularyAlignment
from specalign.drafters.common.weight_loading import require_nonzero_tensors
from specalign.drafters.formats.manifest import MANIFEST
from specalign.drafters.methods.distill.config import BASE_FILE
from specalign.drafters.methods.distill.export import load_merged_model
from specalign.kernels.int8 import INT8_KEY
from specalign.target.derived import round_if_marked
from specalign.target.embeddings import resize_vocabulary
from specalign.target.placement import Placement
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource

log = logging.getLogger(__name__)


def load_for_decoding(folder: Path, target: ModelSource, vocab_size: int, placement: Placement) -> ModelRunner:
    """Returns a runner for the draft model in `folder`, with its vocabulary resized to the target's `vocab_size`."""
    is_checkpoint = (folder / BASE_FILE).exists()
    if is_checkpoint:
        model, source = _load_checkpoint(folder, target, vocab_size, placement)
    else:
        model, source = _load_whole_model(folder, target, vocab_size, placement)

    # It gets no `ShortlistHead`, whose estimate misses too many of a language model's best tokens.
    placement = replace(placement, linear=placement.drafter_linear)
    if getattr(model.config, INT8_KEY, False):
        placement = replace(placement, linear=replace(placement.linear, takes_int8=True))
        if placement.linear.name != "native":
            log.warning("%s is no faster for fitting 8 bits: only the native CPU kernel reads them.", source.name)
    return ModelRunner.for_inference(model, source, placement)


def _load_checkpoint(
    folder: Path, target: ModelSource, vocab_size: int, placement: Placement
) -> tuple[Any, ModelSource]:
    model, source = load_merged_model(folder, target.trust_remote_code)
    alignment = VocabularyAlignment.between(target, source, vocab_size)
    if model.get_output_embeddings().out_features != vocab_size:
        resize_vocabulary(model, vocab_size, alignment.num_known)

    # Only the parameters are cast, because the rotary frequencies are buffers that must stay fp32.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(placement.dtype)
    model.to(placement.device)
    return model, source


def _load_whole_model(
    folder: Path, target: ModelSource, vocab_size: int, placement: Placement
) -> tuple[Any, ModelSource]:
    source = ModelSource.find(str(folder), trust_remote_code=target.trust_remote_code)
    alignment = VocabularyAlignment.between(target, source, vocab_size)
    is_export = (folder / MANIFEST).exists()
    model = alignment.load(source, placement.device, placement.dtype, is_strict=is_export)

    # Only matrices are checked. Some models store a norm's weight as its difference from one, which may be all zero.
    matrices = [(name, weight) for name, weight in model.named_parameters() if weight.ndim > 1]
    require_nonzero_tensors(matrices, folder)

    round_if_marked(model)
    return model, source
