"""Defines the EAGLE-3 and EAGLE-1 modules, under the tensor names that serving engines read.

Both implement `AutoregressiveDrafter`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from specalign.drafters.common.autoregressive import Attend
from specalign.drafters.common.hidden_state_drafter import HiddenStateDrafter
from specalign.drafters.common.layer_config import sliding_window_of
from specalign.drafters.common.layers import DecoderLayer, norm_if
from specalign.drafters.methods.eagle.config import AUX_LAYER_IDS_KEY, is_eagle3
from specalign.drafters.methods.eagle.settings import Settings
from specalign.kernels.vocabulary_loss import Projection
from specalign.target.head import TargetHead
from specalign.target.hidden_states import FINAL_LAYER_ID, HiddenStates
from specalign.target.model_output import ALL_POSITIONS


class Eagle(HiddenStateDrafter):
    """Runs one drafting step. The two variants fill in what comes before and after the decoder layer."""

    settings: Settings

    def __init__(self, config: dict[str, Any], target: TargetHead) -> None:
        super().__init__(config, target)
        # Training's attention applies no sliding window, so its examples must fit inside one.
        self.max_length = sliding_window_of(config) or self.max_length

    def forward(
        self,
        states: Tensor,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        outputs_at: Tensor | slice = ALL_POSITIONS,
    ) -> Tensor:
        layer = self.decoder_layer
        embeddings = self.embed(tokens, states)
        residual, attention_input = self._layer_inputs(states, embeddings)
        cos, sin = self.rotary(positions)

        queries = layer.self_attn.queries(attention_input[outputs_at], (cos[outputs_at], sin[outputs_at]))
        residual = residual[outputs_at]
        keys_and_values = layer.self_attn.keys_and_values(attention_input, (cos, sin))

        layer_output = layer(residual, attend(queries, keys_and_values))
        return self.next_states(layer_output)

    @property
    def decoder_layer(self) -> DecoderLayer:
        """Returns the only decoder layer, which each variant stores under a different name."""
        raise NotImplementedError

    def initial_states(self, hidden_states: HiddenStates) -> Tensor:
        """Turns the target's hidden states into the first step's states [tokens, hidden]."""
        raise NotImplementedError

    def _layer_inputs(self, states: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the decoder layer's residual stream, and the input of its attention."""
        raise NotImplementedError

    def next_states(self, layer_output: Tensor) -> Tensor:
        """Turns the decoder layer's output into the states that `logits` and the next step read."""
        return layer_output

    def logits(self, states: Tensor) -> Tensor:
        """Maps a step's output [tokens, hidden] to logits [tokens, draft vocabulary]."""
        raise NotImplementedError

    def projection(self) -> Projection:
        """Returns the LM head in the form that the chunked loss takes."""
        raise NotImplementedError


class Eagle3(Eagle):
    """Fuses several of the target's hidden states, and predicts tokens with its own LM head.

    That head covers the draft vocabulary. The buffer `d2t` holds offsets: draft id i is the target's id i + d2t[i].
    """

    def __init__(self, config: dict[str, Any], target: TargetHead) -> None:
        super().__init__(config, target)
        self.aux_layer_ids = tuple(config[AUX_LAYER_IDS_KEY])
        hidden_size = config["hidden_size"]
        target_hidden_size = config["target_hidden_size"]

        # Feature fusion. A norm that the config leaves off is the identity.
        self.fc = nn.Linear(len(self.aux_layer_ids) * target_hidden_size, hidden_size, bias=False)
        self.input_norm = norm_if(config.get("norm_before_fc"), self.fc.in_features, config)
        self.fc_norm = nn.ModuleList(
            norm_if(config.get("fc_norm"), target_hidden_size, config) for _ in self.aux_layer_ids
        )

        self.midlayer: Any = DecoderLayer(config, input_norms=("input_layernorm", "hidden_norm"))
        self.norm = nn.RMSNorm(hidden_size, config["rms_norm_eps"])
        self.lm_head = nn.Linear(hidden_size, config["draft_vocab_size"], bias=False)

    @property
    def decoder_layer(self) -> DecoderLayer:
        return self.midlayer

    def fusion_inputs(self, hidden_states: HiddenStates) -> list[Tensor]:
        """Returns each aux layer's hidden states [tokens, target hidden], after the optional norms before `fc`."""
        aux_states = [hidden_states[layer_id] for layer_id in self.aux_layer_ids]
        if not (self.config.get("norm_before_fc") or self.config.get("fc_norm")):
            return aux_states

        concatenated = torch.cat(aux_states, dim=-1).to(self.norm.weight.dtype)
        per_layer = self.input_norm(concatenated).chunk(len(aux_states), dim=-1)
        return [norm(states) for norm, states in zip(self.fc_norm, per_layer, strict=True)]

    def initial_states(self, hidden_states: HiddenStates) -> Tensor:
        return self.fuse(self.fusion_inputs(hidden_states))

    def _layer_inputs(self, states: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        layer = self.midlayer
        normed_states = layer.hidden_norm(states)
        residual = normed_states if self.config.get("norm_before_residual") else states
        attention_input = torch.cat([layer.input_layernorm(embeddings), normed_states], dim=-1)
        return residual, attention_input

    def next_states(self, layer_output: Tensor) -> Tensor:
        return self.norm(layer_output) if self.config.get("norm_output") else layer_output

    def lm_head_input(self, states: Tensor) -> Tensor:
        """Applies the final norm, unless `next_states` already has."""
        return states if self.config.get("norm_output") else self.norm(states)

    def logits(self, states: Tensor) -> Tensor:
        return self.lm_head(self.lm_head_input(states))

    def head_and_norm_weights(self) -> tuple[Tensor, Tensor]:
        return self.lm_head.weight, self.norm.weight

    def projection(self) -> Projection:
        return Projection.linear(self.lm_head, self.token_ids)


class Eagle1(Eagle):
    """Predicts the target's next final hidden state, which the target's LM head turns into logits."""

    aux_layer_ids = (FINAL_LAYER_ID,)

    def __init__(self, config: dict[str, Any], target: TargetHead) -> None:
        super().__init__(config, target)
        hidden_size = config["hidden_size"]

        self.fc = nn.Linear(2 * hidden_size, hidden_size)
        # SGLang always has this bias and vLLM never does, so it is stored and stays zero.
        self.fc.bias.requires_grad_(False).zero_()
        self.layers: Any = nn.ModuleList([DecoderLayer(config, input_norms=())])

    @property
    def decoder_layer(self) -> DecoderLayer:
        return self.layers[0]

    def initial_states(self, hidden_states: HiddenStates) -> Tensor:
        return hidden_states[FINAL_LAYER_ID]

    def _layer_inputs(self, states: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        fused = self.fuse([embeddings, states])
        return fused, fused

    def logits(self, states: Tensor) -> Tensor:
        return self.target.logits(states)

    def projection(self) -> Projection:
        return Projection.linear(self.target.lm_head, then=self.target.logit_transform)


def module_from_config(config: dict[str, Any], target: TargetHead) -> Eagle:
    """Constructs the variant that the config describes, with PyTorch's default weights."""
    if is_eagle3(config):
        return Eagle3(config, target)
    return Eagle1(config, target)
