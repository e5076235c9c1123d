"""Loads a draft model for decoding."""

import logging
from dataclasses import replace
from pathlib import Path

from specalign.drafters.common.alignment import VocabularyAlignment
from specalign.drafters.formats.manifest import MANIFEST
from specalign.drafters.formats.portable import require_nonzero_tensors
from specalign.drafters.methods.distill.export import merged_model
from specalign.drafters.methods.distill.model import BASE_FILE
from specalign.kernels.int8 import INT8_KEY
from specalign.target.derived import round_if_marked
from specalign.target.loading import Placement, resize_vocabulary
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource

log = logging.getLogger(__name__)


def load_draft(folder: Path, target: ModelSource, vocab_size: int, placement: Placement) -> ModelRunner:
    trusted = target.trust_remote_code
    if (folder / BASE_FILE).exists():
        model, source = merged_model(folder, trusted)
        alignment = VocabularyAlignment.between(target, source, vocab_size)
        if model.get_output_embeddings().out_features != vocab_size:
            resize_vocabulary(model, vocab_size, alignment.num_known)
        # Only the parameters are cast: rotary frequencies must stay fp32.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(placement.dtype)
        model.to(placement.device)
    else:
        source = ModelSource.find(str(folder), trust_remote_code=trusted)
        alignment, is_export = VocabularyAlignment.between(target, source, vocab_size), (folder / MANIFEST).exists()
        model = alignment.load(source, placement.device, placement.dtype, is_strict=is_export)
        # Some models keep a norm's weight as its distance from one.
        require_nonzero_tensors(
            ((name, weight) for name, weight in model.named_parameters() if weight.ndim > 1), folder
        )
        round_if_marked(model)
    if getattr(model.config, INT8_KEY, False):
        placement = replace(placement, linear=replace(placement.linear, takes_int8=True))
        if placement.linear.name != "native":
            log.warning("%s is no faster for fitting 8 bits: only the native CPU kernel reads them.", source.name)
    return ModelRunner.for_inference(model, source, placement)
