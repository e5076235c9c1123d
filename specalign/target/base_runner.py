"""Runs the forward pass of any causal language model from transformers."""

import functools
import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, cuda, nn
from transformers.cache_utils import Cache

from specalign.kernels.path import KernelPath
from specalign.target.architecture import context_length, decoder_layers, layer_windows
from specalign.target.cache import SlotCache
from specalign.target.head import TargetHead
from specalign.target.hidden_states import FINAL_LAYER_ID, HiddenStates
from specalign.target.layer_kinds import LayerState, is_recurrent, layer_states
from specalign.target.model_output import ALL_POSITIONS, ModelOutput
from specalign.target.native_model import NativeModel
from specalign.target.own_attention import PaddedView
from specalign.target.placement import Placement
from specalign.target.slot_attention import ActiveStep, PassThroughCache, attending_to_slots
from specalign.target.source import ModelSource
from specalign.target.step import Step
from specalign.utils.errors import require
from specalign.utils.tensors import to_device


class BaseRunner:
    """Wraps a loaded transformers model, and returns its logits and hidden states.

    Calling it runs whole sequences with no cache, as training does. `forward_step` runs a batch over a `SlotCache`.
    Hidden states are read with hooks, so no model's code is forked.

    The load-time probes and the layer kernels need only this class. Other code uses its subclass `ModelRunner`.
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
        self.is_recurrent = is_recurrent(self.config)  # whether any layer is linear attention, Mamba or a convolution

        forward_parameters = inspect.signature(model.forward).parameters
        self.takes_positions = "position_ids" in forward_parameters
        # The argument's name depends on the transformers release.
        self._cache_argument = "cache" if "cache" in forward_parameters else "past_key_values"
        require(
            self._cache_argument in forward_parameters,
            f"{source.name} does not take transformers' cache, so it cannot roll back a rejected draft.",
        )

        # While both are None, `forward_step` uses the model's own attention. `ModelRunner` sets one after a trial.
        self.native_model: NativeModel | None = None
        self.pass_through_cache: PassThroughCache | None = None
        self.applies_window = True  # false if the config names a sliding window that the model's code never reads
        self.avoids_scan = False  # true if its recurrent layers must run a prompt token by token
        self.attention_op: KernelPath | None = None  # the version of slot attention that the last step ran

    @functools.cached_property
    def layers(self) -> nn.ModuleList:
        """The model's decoder layers."""
        return decoder_layers(self.model, self.source.name)

    @functools.cached_property
    def _layer_states(self) -> list[LayerState]:
        return layer_states(self.config)

    @property
    def has_slot_attention(self) -> bool:
        """Whether attention reads the slot cache directly, in the native layers or through `slot_attention.py`."""
        return self.native_model is not None or self.pass_through_cache is not None

    def __call__(
        self,
        input_ids: Tensor,
        *,
        aux_layer_ids: Sequence[int] = (),
        logits_at: slice = ALL_POSITIONS,
        positions: Tensor | None = None,
    ) -> ModelOutput:
        """Runs one causal pass over `input_ids` [batch, tokens]. The LM head runs only on the columns `logits_at`."""
        return self._forward(input_ids, aux_layer_ids, logits_at, positions, cache=None, mask=None)

    def forward_step(
        self,
        tokens: Tensor,
        cache: SlotCache,
        step: Step,
        aux_layer_ids: Sequence[int] = (),
        logits_at: slice | Tensor = ALL_POSITIONS,
    ) -> ModelOutput:
        """Runs one pass over the new `tokens` [batch, tokens] of a batch, and stores their keys and values in `cache`.

        `logits_at` is `ALL_POSITIONS`, `NO_POSITIONS`, or one index into the flattened tokens for each row.
        """
        # Padding may lie past the end of a table of learnt positions, or past the length at which RoPE rescales.
        positions = step.positions.clamp(max=self.context_length - 1)
        windows = layer_windows(self.config, self.applies_window)

        if self.native_model is not None:
            return self.native_model.forward_step(tokens, positions, cache, step, windows, aux_layer_ids, logits_at)

        if self.pass_through_cache is None:
            view = PaddedView(cache, step, num_layers=self.config.num_hidden_layers)
            view.avoids_scan = self.avoids_scan
            mask = view.attention_mask(self.config, self.placement.dtype)
            output = self._forward(tokens, aux_layer_ids, logits_at, positions, view, mask)
        else:
            active = ActiveStep(cache, step, windows)
            self.pass_through_cache.avoids_scan = self.avoids_scan
            rows = tokens.shape if self.is_recurrent else (1, -1)
            with attending_to_slots(self.config, active):
                output = self._forward(
                    tokens.reshape(rows),
                    aux_layer_ids,
                    logits_at,
                    positions.view(rows),
                    self.pass_through_cache,
                    None,
                )
            states = self._layer_states[: len(self.layers)]
            if active.num_layers_run != sum(LayerState.KEYS in state for state in states):
                raise ValueError("its layers do not each call transformers' attention interface once")
            self.attention_op = active.kernel_path

        def by_sequence(values: Tensor) -> Tensor:
            return values.reshape(len(tokens), values.shape[:2].numel() // len(tokens), values.shape[2])

        hidden_states = {layer_id: by_sequence(states) for layer_id, states in output.hidden_states.items()}
        return ModelOutput(by_sequence(output.logits), hidden_states)

    def _forward(
        self,
        input_ids: Tensor,
        aux_layer_ids: Sequence[int],
        logits_at: slice | Tensor,
        positions: Tensor | None,
        cache: Cache | None,
        mask: Any,
    ) -> ModelOutput:
        hidden_states: HiddenStates = {}

        def before_lm_head(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            """Returns what replaces the LM head's input."""
            final_states = args[0]
            hidden_states[FINAL_LAYER_ID] = final_states
            if isinstance(logits_at, Tensor):
                return final_states.flatten(0, 1)[logits_at][None]
            return final_states[:, logits_at]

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

    def tensor(self, integers: Sequence[Any]) -> Tensor:
        """Copies a list of integers, or of such lists, to the model's device without making the host wait."""
        return to_device(integers, self.device)

    def wait(self) -> None:
        """Blocks until the device has finished all the work that is queued on it."""
        if self.device.type == "cuda":
            cuda.synchronize(self.device)
