"""Compiles a model's decoder layers for the steps of a static cache. Prefill and training still run them eagerly.

One layer is compiled, not the whole model. So compiling takes seconds, and the hooks that read hidden states stay
outside the compiled code.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from specalign.kernels.graphs import Capture, choose_capture
from specalign.target.base_runner import BaseRunner
from specalign.target.numerics import logits_agree, probe_tokens
from specalign.target.placement import Placement
from specalign.target.probes import UnsupportedLayersError
from specalign.target.static_cache import StaticCache, StaticCacheView
from specalign.utils.errors import first_line

# Each model in the process compiles the same function twice, and Dynamo's default limit is eight compilations.
_MAX_COMPILATIONS = 256

# The token counts of the trial's steps. Each comes twice, since a wrongly captured length shows only in a replay.
_TRIAL_STEP_SIZES = [3, 1, 3, 1]


def require_compilable(placement: Placement) -> None:
    """Raises `UnsupportedLayersError` if the placement alone rules out compiled layers."""
    if placement.sharded_over:
        raise UnsupportedLayersError("the target is sharded")
    if placement.linear.name != "stock":
        raise UnsupportedLayersError("compiled layers need target.linear_kernel=stock")


@torch.inference_mode()
def compile_layers(runner: BaseRunner) -> Capture:
    """Compiles the layers in place, and returns the function with which a `StaticCache` captures their steps.

    Raises `UnsupportedLayersError` unless replayed steps give the eager model's logits. The model stays usable then,
    because the compiled code runs only with a static cache.
    """
    try:
        compiled_forward = _compile_layer_forward()
        capture = choose_capture(runner.device)
        for index, layer in enumerate(runner.layers):
            layer.forward = functools.partial(_dispatch_forward, layer.forward, compiled_forward, layer, index)
        replays_agree = _replays_agree(runner, capture)
    except Exception as error:  # from the model, Dynamo, a compiler or the driver
        raise UnsupportedLayersError(f"compiled layers failed a trial: {first_line(error)}") from error

    if not replays_agree:
        raise UnsupportedLayersError("compiled layers disagree with the model's own")
    return capture


def _replays_agree(runner: BaseRunner, capture: Capture) -> bool:
    """Returns whether a few captured and replayed steps give the logits of one eager pass."""
    num_tokens = 1 + sum(_TRIAL_STEP_SIZES)
    tokens = probe_tokens(runner.vocab_size, runner.device).repeat(2)[:num_tokens]

    cache = StaticCache(capture)
    runner(tokens[None, :1], cache)
    step_logits = [runner.forward_step(step, cache).logits for step in tokens[1:].split(_TRIAL_STEP_SIZES)]

    expected = runner(tokens[None]).logits[:, 1:]
    return logits_agree(torch.cat(step_logits, dim=1), expected, runner.placement.dtype)


def _compile_layer_forward() -> Callable[..., Any]:
    """Returns `_class_forward`, compiled with dynamic shapes."""
    compiled = torch.compile(_class_forward, fullgraph=True, dynamic=True)
    compiled = torch._dynamo.config.patch(cache_size_limit=_MAX_COMPILATIONS)(compiled)

    # Two sizes that happen to be equal now, such as the cache's width and a head's, must not be assumed to stay equal.
    shape_config: Any = torch.fx.experimental._config
    return shape_config.patch(use_duck_shape=False)(compiled)


def _class_forward(layer: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Calls the `forward` of the layer's class, since that of the instance is replaced by `_dispatch_forward`."""
    return type(layer).forward(layer, *args, **kwargs)


def _dispatch_forward(
    eager_forward: Callable[..., Any],
    compiled_forward: Callable[..., Any],
    layer: nn.Module,
    index: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Runs the compiled layer if a `StaticCacheView` is among the arguments, and the eager layer otherwise."""
    arguments = (*args, *kwargs.values())
    cache_view = next((value for value in arguments if isinstance(value, StaticCacheView)), None)
    if cache_view is None:
        return eager_forward(*args, **kwargs)

    # The compiled code is given only this layer's part of the cache, so it does not depend on the layer's index.
    layer_view = cache_view.layers[index]
    layer_args = [layer_view if value is cache_view else value for value in args]
    layer_kwargs = {name: layer_view if value is cache_view else value for name, value in kwargs.items()}
    return compiled_forward(layer, layer_args, layer_kwargs)
