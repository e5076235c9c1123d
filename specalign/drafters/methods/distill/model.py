"""Defines the module that distillation trains: a frozen draft model with a LoRA adapter."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from peft import get_peft_model
from peft.tuners import lora
from torch import Tensor, nn

from specalign.drafters.common.alignment import VocabularyAlignment
from specalign.drafters.methods.distill.config import make_lora_config
from specalign.drafters.methods.distill.settings import Settings
from specalign.drafters.module import DrafterModule
from specalign.kernels.vocabulary_loss import Projection
from specalign.target import probes
from specalign.target.head import TargetHead
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.model_output import NO_POSITIONS
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource


class LoraDraft(DrafterModule):
    """Loads the draft model with the target's vocabulary size, and adds a new adapter to it.

    PEFT changes the model in place, so `draft` and `adapted` are two wrappers of the same adapted model.
    """

    def __init__(self, settings: Settings, source: ModelSource, target: TargetHead) -> None:
        super().__init__()
        self.settings = settings
        self.source = source
        self.alignment = VocabularyAlignment.between(target.source, source, target.vocab_size)

        model = self.alignment.load(source, target.device, target.placement.dtype)
        self.draft = ModelRunner(model, source, target.placement)
        self.max_length = self.draft.context_length
        self._logit_transform = self.draft.head.logit_transform

        self.adapted = get_peft_model(model, make_lora_config(settings, model, self.alignment.added))
        for layer in self.draft.layers.modules():
            if isinstance(layer, lora.Linear):
                layer.forward = functools.partial(_fused_lora_forward, layer)

    def train(self, mode: bool = True) -> "LoraDraft":
        """Keeps dropout off, so that the model trains on the same logits that it will draft with."""
        return super().train(False)

    def forward(self, input_ids: Tensor, positions: Tensor | None = None) -> Tensor:
        """Maps input_ids [batch, tokens] to final hidden states [batch, tokens, hidden]. It computes no logits."""
        output = self.draft(input_ids, aux_layer_ids=[FINAL_LAYER_ID], logits_at=NO_POSITIONS, positions=positions)
        return output.hidden_states[FINAL_LAYER_ID]

    def recomputable(self) -> nn.ModuleList:
        return self.draft.layers

    def require_packing(self) -> None:
        probes.require_packing(self.draft)

    def projection(self) -> Projection:
        """Returns the draft model's LM head in the form that the chunked loss takes."""
        lm_head = self.draft.model.get_output_embeddings()
        if type(lm_head) is nn.Linear:
            return Projection.linear(lm_head, then=self._logit_transform)

        # PEFT has wrapped the head to train the rows of added tokens, so it can only be called whole.
        def wrapped_head_logits(states: Tensor, depth: int, weights: Sequence[Tensor]) -> Tensor:
            return self._logit_transform(lm_head(states))

        return Projection(wrapped_head_logits, list(lm_head.parameters()), is_by_row=False)


def _fused_lora_forward(layer: Any, inputs: Tensor) -> Tensor:
    """Computes what PEFT's `lora.Linear` does, with two fewer passes over the output.

    The scale is applied to the low-rank activations, and `addmm` adds the base output within the last product.
    """
    base_output = layer.base_layer(inputs)
    down_projection = layer.lora_A["default"]
    up_weight = layer.lora_B["default"].weight

    low_rank = down_projection(inputs.to(up_weight.dtype)).flatten(0, -2) * layer.scaling["default"]
    output = torch.addmm(base_output.flatten(0, -2).to(low_rank.dtype), low_rank, up_weight.T)
    return output.view_as(base_output).to(base_output.dtype)
