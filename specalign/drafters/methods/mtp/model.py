"""Defines the MTP head, around a decoder layer of the target's own class."""

import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from specalign.drafters.common.autoregressive import Attend
from specalign.drafters.methods.mtp.layout import HeadLayout
from specalign.drafters.methods.mtp.settings import Settings
from specalign.drafters.module import DrafterModule
from specalign.kernels.anchor_attention import choose_anchor_attention
from specalign.kernels.vocabulary_loss import Projection
from specalign.target.architecture import layer_sizes
from specalign.target.head import TargetHead
from specalign.target.hidden_states import FINAL_LAYER_ID, HiddenStates
from specalign.target.model_output import ALL_POSITIONS
from specalign.target.sizes import skeleton
from specalign.target.source import ModelSource

_IMPLEMENTATION = "specalign_mtp"
_EXPERTS_PREFIX = "layer.mlp.experts."


class HeadWeights(DrafterModule):
    """Holds the head's modules. They are built on the meta device, from the target's config alone."""

    def __init__(self, target: ModelSource) -> None:
        super().__init__()
        decoder = skeleton(target).get_decoder()
        self.layer_config = _with_head_layer(decoder.config)
        self._rotary_class = type(decoder.rotary_emb)
        width = self.layer_config.hidden_size

        # Qwen's norms multiply by one plus their weight, so the class matters.
        norm_class: Any = type(decoder.norm)
        make_norm = functools.partial(norm_class, width, eps=self.layer_config.rms_norm_eps)
        with torch.device("meta"):
            self.embedding_norm = make_norm()
            self.hidden_norm = make_norm()
            self.fc = nn.Linear(2 * width, width, bias=False)
            self.layer = type(decoder.layers[0])(self.layer_config, len(decoder.layers))
            self.norm = make_norm()

    def routed_experts(self) -> list[nn.Parameter]:
        return [weight for name, weight in self.named_parameters() if name.startswith(_EXPERTS_PREFIX)]

    def recomputable(self) -> list[nn.Module]:
        return [self.layer.mlp]


class MtpHead(HeadWeights):
    """Implements `AutoregressiveDrafter`. The embedding and the LM head are the target's, frozen and whole."""

    settings: Settings
    start: dict[str, Tensor]  # only in training: the stored tensors that it began from
    aux_layer_ids: tuple[int, ...] = (FINAL_LAYER_ID,)
    token_ids = None

    def __init__(self, target: TargetHead, layout: HeadLayout) -> None:
        super().__init__(target.source)
        self.target = target
        self.layout = layout
        self.config = _attention_sizes(self.layer_config) | {"model_type": self.layer_config.model_type}
        # A bound method is no submodule, so casting the head leaves RoPE's frequencies in fp32.
        self._rotary = self._rotary_class(self.layer_config).to(target.device).forward

    def initial_states(self, hidden_states: HiddenStates) -> Tensor:
        return hidden_states[FINAL_LAYER_ID]

    def forward(
        self,
        states: Tensor,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        outputs_at: Tensor | slice = ALL_POSITIONS,
    ) -> Tensor:
        embeddings = F.embedding(tokens, self.target.embedding_weight).to(states.dtype)
        if self.layout.masks_first_embedding:
            embeddings = embeddings.masked_fill(positions[:, None] == 0, 0)
        joined = torch.cat([self.embedding_norm(embeddings), self.hidden_norm(states)], dim=-1)
        residual = self.fc(joined).to(states.dtype)[None]

        # The layer is run in two parts, so that its experts skip the tokens that give only keys and values.
        attended, _ = self.layer.self_attn(
            hidden_states=self.layer.input_layernorm(residual),
            position_embeddings=self._rotary(residual, positions[None]),
            attention_mask=None,
            attend=attend,
            outputs_at=outputs_at,
        )
        residual = (residual + attended)[:, outputs_at]
        if residual.numel():
            residual = residual + self.layer.mlp(self.layer.post_attention_layernorm(residual))
        return self.norm(residual)[0]

    def logits(self, states: Tensor) -> Tensor:
        return self.target.logits(states)

    def projection(self) -> Projection:
        """Returns the LM head in the form that the chunked loss takes."""
        return Projection.linear(self.target.lm_head, then=self.target.logit_transform)

    def describe_attention(self, dtype: torch.dtype) -> str:
        _, path = choose_anchor_attention(self.target.device, dtype, head_size=self.config["head_dim"])
        return str(path)


def _with_head_layer(config: Any) -> Any:
    """Returns a config with one more layer, which has full attention and the last layer's kind of MLP."""
    config = copy.deepcopy(config)
    config.num_hidden_layers += 1
    if getattr(config, "layer_types", None):
        config.layer_types = [*config.layer_types, "full_attention"]
    if getattr(config, "mlp_layer_types", None):
        config.mlp_layer_types = [*config.mlp_layer_types, config.mlp_layer_types[-1]]
    config._attn_implementation = _IMPLEMENTATION
    return config


def _attention_sizes(config: Any) -> dict[str, Any]:
    sizes = layer_sizes(config, config.hidden_size)
    if hasattr(config, "qk_nope_head_dim"):
        # Latent attention expands its keys for every head.
        sizes["head_dim"] = config.qk_nope_head_dim + config.qk_rope_head_dim
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    return sizes


def _attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    scaling: float,
    attend: Attend,
    outputs_at: Tensor | slice,
    **_: Any,
) -> tuple[Tensor, None]:
    """Implements transformers' attention interface with an `Attend`. The inputs are [1, heads, tokens, head size]."""
    queries, keys, values = (heads[0].transpose(0, 1).to(value.dtype) for heads in (query, key, value))
    head_size = queries.shape[-1]
    value_size = values.shape[-1]

    # An `Attend` has the usual scale, and values as wide as the keys. Latent attention has neither.
    wanted_queries = queries[outputs_at] * (scaling * head_size**0.5)
    attended = attend(wanted_queries, (keys, F.pad(values, (0, head_size - value_size))))[..., :value_size]

    output = attended.new_zeros(len(queries), *attended.shape[1:])
    if isinstance(outputs_at, slice):
        output[outputs_at] = attended
        return output[None], None

    # An anchor at position 0 shares its index with the next anchor, and both have the same output.
    counts = output.new_zeros(len(output)).index_add(0, outputs_at, output.new_ones(len(outputs_at)))
    return output.index_add(0, outputs_at, attended / counts[outputs_at, None, None])[None], None


AttentionInterface.register(_IMPLEMENTATION, _attention_forward)
