"""Runs the forward pass of any attention-only causal model from transformers."""

import functools
import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from specalign.kernels.graphs import Tensors
from specalign.target.architecture import context_length, decoder_layers
from specalign.target.cache import KVCache
from specalign.target.head import TargetHead
from specalign.target.hidden_states import FINAL_LAYER_ID, HiddenStates
from specalign.target.masks import chain_tree_mask, tree_attention_mask
from specalign.target.model_output import ALL_POSITIONS, LAST_POSITION, ModelOutput
from specalign.target.placement import Placement
from specalign.target.source import ModelSource
from specalign.target.static_cache import StaticCacheView
from specalign.utils.errors import require


class BaseRunner:
    """Wraps a loaded transformers model, and returns its logits and hidden states for a batch, a chain or a tree.

    Hidden states are read with hooks, so no model's code is forked. The load-time probes and the layer kernels need
    only this class. Other code uses its subclass `ModelRunner`.
    """

    def __init__(self, model: Any, source: ModelSource, placement: Placement) -> None:
        self.model = model
        self.source = source
        self.placement = placement
        self.device = placement.device

        self.head = TargetHead.of_model(model, source, placement)
        self.config = model.config.get_text_config(decoder=True)
        self.context_length = context_length(self.config)
        self.vocab_size = self.head.vocab_size

        forward_parameters = inspect.signature(model.forward).parameters
        self.takes_positions = "position_ids" in forward_parameters
        # The argument's name depends on the transformers release.
        self._cache_argument = "cache" if "cache" in forward_parameters else "past_key_values"
        require(
            self._cache_argument in forward_parameters,
            f"{source.name} has no KV cache that can be rolled back. Recurrent models are not supported.",
        )

    @functools.cached_property
    def layers(self) -> nn.ModuleList:
        """The model's decoder layers."""
        return decoder_layers(self.model, self.source.name)

    def __call__(
        self,
        input_ids: Tensor,
        cache: KVCache | StaticCacheView | None = None,
        *,
        aux_layer_ids: Sequence[int] = (),
        logits_at: slice | Tensor = ALL_POSITIONS,
        positions: Tensor | None = None,
        mask: Any = None,
    ) -> ModelOutput:
        """Runs one forward pass over `input_ids` [batch, tokens], and appends their keys and values to `cache`.

        The LM head runs only on the positions `logits_at`. `positions` and `mask` are transformers' `position_ids` and
        `attention_mask`.
        """
        hidden_states: HiddenStates = {}

        def before_lm_head(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            final_states = args[0]
            hidden_states[FINAL_LAYER_ID] = final_states
            return final_states[:, logits_at]  # replaces the LM head's input

        def before_layer(layer_id: int, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
            hidden_states[layer_id] = args[0] if args else kwargs["hidden_states"]

        arguments = {"attention_mask": mask, self._cache_argument: cache, "use_cache": cache is not None}
        if positions is not None and self.takes_positions:
            arguments["position_ids"] = positions

        with ExitStack() as hooks:
            lm_head = self.model.get_output_embeddings()
            hooks.enter_context(lm_head.register_forward_pre_hook(before_lm_head))
            for layer_id in set(aux_layer_ids) - {FINAL_LAYER_ID}:
                hook = functools.partial(before_layer, layer_id)
                hooks.enter_context(self.layers[layer_id].register_forward_pre_hook(hook, with_kwargs=True))

            logits = self.model(input_ids=input_ids, **arguments).logits

        return ModelOutput(logits, {layer_id: hidden_states[layer_id] for layer_id in aux_layer_ids})

    def forward_step(
        self,
        tokens: Tensor,
        cache: KVCache,
        tree_mask: Tensor | None = None,
        aux_layer_ids: tuple[int, ...] = (),
        last_only: bool = False,
    ) -> ModelOutput:
        """Runs one decoding step over the new `tokens` [nodes] of one sequence. A `StaticCache` replays it as a graph.

        The tokens are a chain, or a tree in which node i attends to the nodes that `tree_mask[i]` marks. With
        `last_only`, only the last token gets logits.
        """
        logits, *aux_states = cache.step(self._forward_step, tokens, tree_mask, aux_layer_ids, last_only)
        return ModelOutput(logits, dict(zip(aux_layer_ids, aux_states, strict=True)))

    def _forward_step(
        self,
        cache: KVCache | StaticCacheView,
        tokens: Tensor,
        tree_mask: Tensor | None,
        aux_layer_ids: tuple[int, ...],
        last_only: bool,
    ) -> Tensors:
        """Returns the logits and then each aux layer's states, as the flat tuple that graph capture needs."""
        if tree_mask is None and isinstance(cache, StaticCacheView):
            # A static cache shows its unfilled slots too, so even a chain needs an explicit mask.
            tree_mask = chain_tree_mask(tokens)

        # Without a tree mask, transformers derives the positions and the causal mask itself.
        position_ids = None
        attention_mask = None
        if tree_mask is not None:
            num_cached, num_slots = cache.span(len(tokens))
            # A node attends to itself and its ancestors, so its row of the tree mask sums to its depth plus one.
            positions = num_cached + tree_mask.sum(-1) - 1
            position_ids = positions[None]
            attention_mask = tree_attention_mask(
                self.config, tree_mask, positions, prefix=num_cached, width=num_slots, dtype=self.placement.dtype
            )

        output = self(
            tokens[None],
            cache,
            aux_layer_ids=aux_layer_ids,
            logits_at=LAST_POSITION if last_only else ALL_POSITIONS,
            positions=position_ids,
            mask=attention_mask,
        )
        aux_states = [output.hidden_states[layer_id] for layer_id in aux_layer_ids]
        return (output.logits, *aux_states)

    def tensor(self, token_ids: Sequence[int]) -> Tensor:
        """Copies integers to the model's device, without making the host wait for the device."""
        return torch.tensor(token_ids, dtype=torch.long).to(self.device, non_blocking=True)

    def wait(self) -> None:
        """Blocks until the device has finished all the work that is queued on it."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
