"""Defines the block drafter's module, under the tensor names that serving engines read.

A block's slots attend to each other in both directions, and to the context: the target's hidden states before the
anchor. Training and drafting call the same `forward`, and differ only in the attention function that they pass to it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.drafters.common.hidden_state_drafter import HiddenStateDrafter
from specalign.drafters.common.layers import KeysAndValues
from specalign.drafters.methods.dspark import confidence
from specalign.drafters.methods.dspark.config import CALIBRATION, aux_layer_ids_of, num_speculative_tokens, variant_of
from specalign.drafters.methods.dspark.layers import BlockLayer, ConvolvedLayer
from specalign.drafters.methods.dspark.selector import CandidateSelector
from specalign.drafters.methods.dspark.settings import Settings
from specalign.kernels.linear import PanelLinear
from specalign.kernels.vocabulary_loss import Projection
from specalign.target.head import TargetHead

# Takes a layer's index, the queries [blocks, block size, heads, head size], the context's keys and values
# [context, key heads, head size], and the blocks' keys and values [blocks, block size, key heads, head size].
# Returns the attention's output, shaped like the queries.
Attend = Callable[[int, Tensor, KeysAndValues, KeysAndValues], Tensor]

_MAY_BE_ZERO = ("markov_w2", "confidence_head", "kernel_projection", "successor_codebook")


class MarkovHead(nn.Module):
    """Holds a low-rank bigram table: the bias that the previous token adds to each logit."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        vocab_size = config["vocab_size"]
        draft_vocab_size = config.get("draft_vocab_size", vocab_size)
        rank = config["markov_rank"]

        self.markov_w1 = nn.Embedding(vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, draft_vocab_size, bias=False)

    def logit_bias(self, previous_tokens: Tensor) -> Tensor:
        """Maps tokens [tokens] to biases [tokens, draft vocabulary]."""
        return self.markov_w2(self.markov_w1(previous_tokens))


class DSpark(HiddenStateDrafter):
    """Predicts a block of tokens in one pass. Without the Markov and confidence heads, it is DFlash or DFlash 2.

    The LM head is never trained. It is the target's, or with a draft vocabulary a copy of those tokens' rows.
    """

    settings: Settings

    def __init__(self, config: dict[str, Any], target: TargetHead) -> None:
        super().__init__(config, target)
        self.aux_layer_ids = aux_layer_ids_of(config)
        self.num_speculative_tokens = num_speculative_tokens(config)
        hidden_size = config["hidden_size"]

        self.fc = nn.Linear(len(self.aux_layer_ids) * hidden_size, hidden_size, bias=False)
        self.hidden_norm = nn.RMSNorm(hidden_size, config["rms_norm_eps"])
        self.norm = nn.RMSNorm(hidden_size, config["rms_norm_eps"])

        is_dflash2 = variant_of(config) == "dflash2"
        layer_class = ConvolvedLayer if is_dflash2 else BlockLayer
        self.layers: Any = nn.ModuleList(layer_class(config) for _ in config["layer_types"])

        self.lm_head: nn.Linear | None = None
        if self.d2t is not None:
            self.lm_head = nn.Linear(hidden_size, len(self.d2t), bias=False).requires_grad_(False)

        self.markov_head = MarkovHead(config) if config.get("markov_rank") else None
        self.candidate_selector = CandidateSelector(config) if is_dflash2 else None

        self.confidence_head: Any = None
        if config.get("enable_confidence_head"):
            self.confidence_head = nn.ModuleDict({"proj": nn.Linear(hidden_size + config["markov_rank"], 1)})

        self.may_be_zero = tuple(name for name in self.state_dict() if any(part in name for part in _MAY_BE_ZERO))

    def forward(
        self,
        aux_hidden_states: list[Tensor],
        context_positions: Tensor,
        anchor_tokens: Tensor,
        anchor_positions: Tensor,
        attend: Attend,
    ) -> Tensor:
        """Runs one block for each anchor, and returns the LM head's input [blocks, speculative tokens, hidden].

        Each of `aux_hidden_states` is [context, hidden], at `context_positions` [context]. The anchors' tokens and
        positions are [blocks].
        """
        block_size = self.config["block_size"]
        context = self.context_states(aux_hidden_states)

        block_tokens = F.pad(anchor_tokens[:, None], (0, block_size - 1), value=self.config["mask_token_id"])
        states = self.embed(block_tokens, like=context)

        block_positions = anchor_positions[:, None] + torch.arange(block_size, device=anchor_positions.device)
        block_rotation = self.rotary(block_positions)
        context_rotation = self.rotary(context_positions)

        # Every layer projects the same context to keys and values. Only the block's states pass through the layers.
        for layer_index, layer in enumerate(self.layers):
            attention = layer.self_attn
            normed_states = layer.attention_input(states)
            context_kv = attention.keys_and_values(context, context_rotation)
            block_kv = attention.keys_and_values(normed_states, block_rotation)
            queries = attention.queries(normed_states, block_rotation)
            states = layer(states, attend(layer_index, queries, context_kv, block_kv))

        return self.norm(states[:, -self.num_speculative_tokens :])

    def context_states(self, aux_hidden_states: list[Tensor]) -> Tensor:
        """Fuses the target's hidden states into what every layer projects to keys and values, [..., hidden]."""
        return self.hidden_norm(self.fuse(aux_hidden_states))

    def base_logits(self, states: Tensor) -> Tensor:
        """Returns the logits before the Markov head's or the selector's bias.

        Engines apply the target's LM head without the target's logit scale or soft cap, so this does too.
        """
        if self.lm_head is not None:
            return self.lm_head(states)
        return self.target.raw_logits(states)

    def head_and_norm_weights(self) -> tuple[Tensor, Tensor] | None:
        lm_head = self.target.lm_head if self.lm_head is None else self.lm_head
        if lm_head.bias is not None:
            return None
        # A packed head's `weight` would stay in memory as long as the target does.
        return lm_head.unpack() if isinstance(lm_head, PanelLinear) else lm_head.weight, self.norm.weight

    def logits_after(self, previous_tokens: Tensor, states: Tensor, base_logits: Tensor) -> Tensor:
        """Returns one slot's logits [..., draft vocabulary] after each of `previous_tokens` [...]."""
        if self.candidate_selector is not None:
            return self.candidate_selector.logits(states, previous_tokens, base_logits)
        if self.markov_head is not None:
            return base_logits + self.markov_head.logit_bias(previous_tokens)
        return base_logits.expand(*previous_tokens.shape, -1)

    def head_inputs(self, states: Tensor, previous_tokens: Tensor) -> Tensor:
        """Appends to each state the Markov embedding of the token before the one that it predicts.

        `projection` and `confidence_logits` read the result, [..., hidden + Markov rank].
        """
        if self.markov_head is None:
            return states
        return torch.cat([states, self.markov_head.markov_w1(previous_tokens)], dim=-1)

    def confidence_logits(self, head_inputs: Tensor) -> Tensor:
        """Returns the uncalibrated logit [...] of each drafted token's acceptance probability."""
        return self.confidence_head.proj(head_inputs)[..., 0]

    def projection(self) -> Projection:
        """Returns the map from `head_inputs` to logits, Markov bias included, in the form that the loss takes."""
        lm_head = self.target.lm_head if self.lm_head is None else self.lm_head
        base = Projection.linear(lm_head, self.token_ids)
        if self.markov_head is None:
            return base

        def logits_with_bias(head_inputs: Tensor, depth: int, weights: Sequence[Tensor]) -> Tensor:
            markov_weight, *lm_head_weights = weights
            sizes = [self.config["hidden_size"], self.config["markov_rank"]]
            states, markov_embeddings = head_inputs.split(sizes, dim=-1)
            return base.apply(states, depth, lm_head_weights) + F.linear(markov_embeddings, markov_weight)

        return Projection(logits_with_bias, [self.markov_head.markov_w2.weight, *base.tensors], self.token_ids)

    def calibrate(self, calibration_data: Tensor) -> None:
        self.config[CALIBRATION] = confidence.calibrate(calibration_data)
