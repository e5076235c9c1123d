"""Loads a target or a draft model for inference, chooses the kernel of its layers, and sets up graph capture."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from specalign.kernels.graphs import Capture
from specalign.kernels.path import KernelPath
from specalign.target import probes
from specalign.target.base_runner import BaseRunner
from specalign.target.cache import SlotCache
from specalign.target.compiled_layers import compile_layers, require_compilable
from specalign.target.native_layers import fuse_layers
from specalign.target.placement import Placement
from specalign.target.probes import StepTrial, UnsupportedLayersError
from specalign.target.sharding import Shards, load_sharded
from specalign.target.source import ModelSource
from specalign.target.weights import load_weights
from specalign.utils.errors import require

log = logging.getLogger(__name__)

_UNTRIED = KernelPath("own", "no other has been tried")


class ModelRunner(BaseRunner):
    """Runs a target or a draft model with the fastest layers that it supports. `BaseRunner` has the forward pass.

    `layer_path` says which layers run: `native` (in C, on a CPU), `compiled` (torch.compile, and CUDA
    graphs on a GPU) or `stock` (as transformers wrote them). `attention_path` says which attention they use over the
    cache: `native`, `triton`, `pytorch` or the model's `own`.
    """

    def __init__(self, model: Any, source: ModelSource, placement: Placement) -> None:
        """Wraps `model` and leaves it unchanged, so that it can be trained. For inference, use `load`."""
        super().__init__(model, source, placement)
        self.shards: Shards | None = None
        self.layer_path = KernelPath("stock", "as requested")
        self.attention_path = _UNTRIED
        # Every decoder of this model shares the cache, so only one of them may run at a time.
        self.cache = SlotCache(self.device)

    @classmethod
    def load(cls, source: ModelSource, placement: Placement) -> "ModelRunner":
        """Loads the model's weights, whole or sharded as `placement` says, and prepares it for inference."""
        if not placement.sharded_over:
            model = load_weights(source, placement.device, placement.dtype)
            return cls.for_inference(model, source, placement)

        model, shards = load_sharded(source, placement, placement.sharded_over)
        runner = cls.for_inference(model, source, placement)
        runner.shards = shards
        return runner

    @classmethod
    def for_inference(cls, model: Any, source: ModelSource, placement: Placement) -> "ModelRunner":
        """Prepares a loaded model for inference. Its layers are changed in place, so the caller must not reuse it."""
        placement.linear.pack(model)
        runner = cls(model, source, placement)
        probes.require_rollback(runner)
        runner._choose_kernels()
        return runner

    @contextmanager
    def independent_passes(self) -> Iterator[None]:
        """Lets each rank run a different number of forward passes inside the block.

        Outside such a block, all the ranks of a sharded target must run the same number.
        """
        yield
        if self.shards:
            self.shards.serve_other_ranks()

    @property
    def is_batch_invariant(self) -> bool:
        """Whether a token's logits have the same bits whatever other tokens are in its pass."""
        return self.layer_path.name == "native"

    @property
    def reads_are_free(self) -> bool:
        """Whether a round may read tensors on the host as it goes. Otherwise it reads once, at its end.

        Only a CPU has no device to wait for. Asking for stock or compiled layers makes it take a GPU's steps.
        """
        return self.device.type == "cpu" and self.placement.layer_kernel in ("auto", "native")

    @functools.cached_property
    def tree_unsupported_reason(self) -> str | None:
        """Why this model can verify only chains, or None if it can verify trees."""
        return probes.tree_unsupported_reason(self)

    @functools.cached_property
    def padding_unsupported_reason(self) -> str | None:
        """Why this model can verify the drafts of only one sequence at a time, or None if it takes batches."""
        return probes.padding_unsupported_reason(self)

    @functools.cached_property
    def capture(self) -> Capture | None:
        """The function that captures a decoding step as a graph, or None if steps run eagerly.

        The first read compiles the layers. That is put off until now because only decoding needs them.
        """
        if self.layer_path.name != "compiled":
            return None

        log.info("Compiling the layers of %s. The first time takes longest.", self.source.name)
        try:
            return self._compile_layers()
        except UnsupportedLayersError as error:
            self._fall_back_to_stock_layers(reason=str(error))
            log.warning("Decoder layers of %s: %s.", self.source.name, self.layer_path)
            return None

    def _compile_layers(self) -> Capture:
        require_compilable(self.placement)
        if not self.has_slot_attention:
            raise UnsupportedLayersError(f"compiled layers need slot attention, and {self.attention_path.reason}")
        return compile_layers(self)

    def _choose_kernels(self) -> None:
        """Chooses the layers and the attention for decoding. Each is first tried against the model's own."""
        trial = self._make_trial()
        self._choose_layer_kernel(trial)
        self._choose_attention(trial)

    def choose_attention(self) -> None:
        """Chooses only the attention, unless that is done. It is for decoding with a model that is in training."""
        if self.attention_path is _UNTRIED:
            self._choose_attention(self._make_trial())

    def _make_trial(self) -> StepTrial:
        if self.is_recurrent and probes.scan_ignores_state(self):
            log.info("%s reads prompts token by token: its layers' scan cannot continue a sequence.", self.source.name)
            self.avoids_scan = True
        self.applies_window = not probes.ignores_sliding_window(self)
        return StepTrial(self)

    def _choose_attention(self, trial: StepTrial) -> None:
        if self.layer_path.name == "native":
            self.attention_path = KernelPath("native")
        elif reason := probes.try_slot_attention(self, trial):
            self.attention_path = KernelPath("own", reason)
        else:
            assert self.attention_op is not None  # the trial has run it
            self.attention_path = self.attention_op
        self.cache.needs_finite_padding = self.attention_path.name not in ("native", "triton")

    def _choose_layer_kernel(self, trial: StepTrial) -> None:
        """Applies `target.layer_kernel`, where `auto` means compiled layers on a GPU and native ones on a CPU."""
        kernel = self.placement.layer_kernel
        if kernel == "auto":
            kernel = "compiled" if self.device.type == "cuda" else "native"

        if kernel == "compiled":
            self.layer_path = KernelPath("compiled")  # `capture` compiles them on first use
        elif kernel == "native":
            self.layer_path = KernelPath("native")
            try:
                fuse_layers(self, trial)
            except UnsupportedLayersError as error:
                self._fall_back_to_stock_layers(reason=str(error))

    def _fall_back_to_stock_layers(self, reason: str) -> None:
        """Records why the stock layers run, or raises `UserError` if the user asked for another kernel by name."""
        requested = self.placement.layer_kernel
        require(requested == "auto", f"target.layer_kernel={requested} cannot run {self.source.name}: {reason}.")
        self.layer_path = KernelPath("stock", reason)
