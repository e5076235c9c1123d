"""Any attention-only causal model from transformers, as the decoder and the trainer see it."""

import functools
import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from specalign.kernels.graphs import Capture, Tensors
from specalign.kernels.path import KernelPath
from specalign.target import probes
from specalign.target.architecture import context_length, decoder_layers
from specalign.target.cache import KVCache
from specalign.target.compiled_layers import compile_layers
from specalign.target.head import TargetHead
from specalign.target.hidden_states import FINAL_LAYER_ID, HiddenStates
from specalign.target.loading import Placement, load_weights
from specalign.target.masks import chain_tree_mask, tree_attention_mask
from specalign.target.native_layers import fuse_layers
from specalign.target.sharding import Shards, load_sharded
from specalign.target.source import ModelSource
from specalign.target.static_cache import Window, make_cache
from specalign.utils.errors import require

log = logging.getLogger(__name__)

ALL_POSITIONS, LAST_POSITION, NO_POSITIONS = slice(None), slice(-1, None), slice(0, 0)


@dataclass(frozen=True)
class ModelOutput:
    logits: Tensor  # [batch, positions asked for, vocabulary]
    hidden_states: HiddenStates  # each [batch, tokens, width]


class ModelRunner:
    """A target, or a draft model. Features are read with hooks, so no model file is forked."""

    def __init__(self, model: Any, source: ModelSource, placement: Placement) -> None:
        self.model, self.source, self.placement = model, source, placement
        self.device = placement.device
        self.shards: Shards | None = None
        self.head = TargetHead.of_model(model, source, placement)
        self.layer_path = KernelPath("stock", "as requested")
        self.config = model.config.get_text_config(decoder=True)
        self.context_length = context_length(self.config)
        self.vocab_size = self.head.vocab_size
        arguments = inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"
        self.takes_positions = "position_ids" in arguments
        require(
            self._cache_argument in arguments,
            f"{source.name} has no KV cache that can be rolled back. Recurrent models are not supported.",
        )

    @classmethod
    def load(cls, source: ModelSource, placement: Placement) -> "ModelRunner":
        if not placement.sharded_over:
            return cls.for_inference(load_weights(source, placement.device, placement.dtype), source, placement)
        model, shards = load_sharded(source, placement, placement.sharded_over)
        loaded = cls.for_inference(model, source, placement)
        loaded.shards = shards
        return loaded

    @contextmanager
    def independent_passes(self) -> Iterator[None]:
        """Inside, each rank runs as many passes as it likes. Elsewhere, the ranks of a sharded target run the same."""
        yield
        if self.shards:
            self.shards.serve()

    @classmethod
    def for_inference(cls, model: Any, source: ModelSource, placement: Placement) -> "ModelRunner":
        """Takes over `model`, whose layers are packed and swapped in place."""
        placement.linear.pack(model)
        wrapped = cls(model, source, placement)
        probes.require_rollback(wrapped)
        wrapped._choose_layers()
        return wrapped

    def __call__(
        self,
        input_ids: Tensor,
        cache: KVCache | Window | None = None,
        *,
        aux_layer_ids: Sequence[int] = (),
        logits_at: slice | Tensor = ALL_POSITIONS,
        positions: Tensor | None = None,
        mask: Any = None,
    ) -> ModelOutput:
        """One pass over input_ids [batch, tokens]. The head runs only on the positions `logits_at`."""
        hidden_states: HiddenStates = {}

        def read_final(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            hidden_states[FINAL_LAYER_ID] = args[0]
            return args[0][:, logits_at]

        def read_layer_input(layer_id: int, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
            hidden_states[layer_id] = args[0] if args else kwargs["hidden_states"]

        arguments = {"attention_mask": mask, self._cache_argument: cache, "use_cache": cache is not None}
        if positions is not None and self.takes_positions:
            arguments["position_ids"] = positions
        with ExitStack() as hooks:
            hooks.enter_context(self.model.get_output_embeddings().register_forward_pre_hook(read_final))
            for layer_id in set(aux_layer_ids) - {FINAL_LAYER_ID}:
                hook = functools.partial(read_layer_input, layer_id)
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
        """One step over tokens [nodes]: a chain, or a tree in which node i sees the nodes `ancestry[i]`."""
        logits, *states = cache.step(self._forward_step, tokens, tree_mask, aux_layer_ids, last_only)
        return ModelOutput(logits, dict(zip(aux_layer_ids, states, strict=True)))

    def _forward_step(
        self,
        cache: KVCache | Window,
        tokens: Tensor,
        tree_mask: Tensor | None,
        aux_layer_ids: tuple[int, ...],
        last_only: bool,
    ) -> Tensors:
        layout: dict[str, Any] = {}
        if tree_mask is not None or isinstance(cache, Window):
            tree_mask = chain_tree_mask(tokens) if tree_mask is None else tree_mask
            start, width = cache.span(len(tokens))
            positions = start + tree_mask.sum(-1) - 1
            mask = tree_attention_mask(self.config, tree_mask, positions, start, width, self.placement.dtype)
            layout = {"positions": positions[None], "mask": mask}
        output = self(
            tokens[None],
            cache,
            aux_layer_ids=aux_layer_ids,
            logits_at=LAST_POSITION if last_only else ALL_POSITIONS,
            **layout,
        )
        return output.logits, *(output.hidden_states[layer_id] for layer_id in aux_layer_ids)

    @functools.cached_property
    def request_cache(self) -> KVCache:
        """Serves one request at a time and outlives it, because graphs are captured for its memory."""
        return make_cache(self.capture)

    @functools.cached_property
    def capture(self) -> Capture | None:
        """How steps are captured, if they are. Asking compiles the layers, which only a decoder has use for."""
        if self.layer_path.name != "compiled":
            return None
        log.info("Compiling the layers of %s. The first time takes longest.", self.source.name)
        capture = compile_layers(self)
        if not isinstance(capture, str):
            return capture
        self._keep_stock_layers(capture)
        log.warning("Decoder layers of %s: %s.", self.source.name, self.layer_path)
        return None

    def _choose_layers(self) -> None:
        requested = self.placement.layer_kernel
        if requested == "compiled" or (requested == "auto" and self.device.type == "cuda"):
            self.layer_path = KernelPath("compiled")
        elif requested != "stock":
            self.layer_path = KernelPath("native")
            if unsupported_reason := fuse_layers(self):
                self._keep_stock_layers(unsupported_reason)

    def _keep_stock_layers(self, unsupported_reason: str) -> None:
        requested = self.placement.layer_kernel
        require(
            requested == "auto", f"target.layer_kernel={requested} cannot run {self.source.name}: {unsupported_reason}."
        )
        self.layer_path = KernelPath("stock", unsupported_reason)

    @property
    def is_batch_invariant(self) -> bool:
        """Whether a token's logits have the same bits whatever else is in its pass."""
        return self.layer_path.name == "native"

    def tensor(self, token_ids: Sequence[int]) -> Tensor:
        # A blocking copy would make the host wait for the device.
        return torch.tensor(token_ids, dtype=torch.long).to(self.device, non_blocking=True)

    def wait(self) -> None:
        """Until the device has done what it was given."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    @functools.cached_property
    def tree_unsupported_reason(self) -> str | None:
        """Why this model can verify only chains, or None."""
        return probes.tree_unsupported_reason(self)

    @functools.cached_property
    def layers(self) -> nn.ModuleList:
        return decoder_layers(self.model, self.source.name)
