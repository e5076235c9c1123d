"""Compiles a model's decoder layers for passes over a slot cache. Training still runs them eagerly.

One layer is compiled, not the whole model. So compiling takes seconds, and the hooks that read hidden states stay
outside the compiled code. A recurrent layer is not compiled, but its kernels are captured in the graphs like the rest.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from specalign.kernels.graphs import Capture, Graphs, choose_capture
from specalign.target.base_runner import BaseRunner
from specalign.target.layer_kinds import LayerState, layer_states
from specalign.target.placement import Placement
from specalign.target.probes import StepTrial, UnsupportedLayersError
from specalign.target.slot_attention import active_step
from specalign.utils.errors import first_line

# Each model in the process compiles the same function twice, and Dynamo's default limit is eight compilations.
_MAX_COMPILATIONS = 256


def require_compilable(placement: Placement) -> None:
    """Raises `UnsupportedLayersError` if the placement alone rules out compiled layers."""
    if placement.sharded_over:
        raise UnsupportedLayersError("the target is sharded")
    if placement.linear.name != "stock":
        raise UnsupportedLayersError("compiled layers need target.linear_kernel=stock")


def compile_layers(runner: BaseRunner) -> Capture:
    """Compiles the layers in place, and returns the function that captures their steps as graphs.

    Raises `UnsupportedLayersError`, and leaves the layers as they were, unless replayed steps give the eager logits.
    """
    trial = StepTrial(runner)
    eager_forwards = [layer.forward for layer in runner.layers]
    try:
        compiled_forward = _compile_layer_forward()
        capture = choose_capture(runner.device)
        for layer, state in zip(runner.layers, layer_states(runner.config), strict=True):
            if LayerState.RECURRENT not in state:
                layer.forward = functools.partial(_dispatch_forward, layer.forward, compiled_forward, layer)
        if trial.passes(Graphs(capture, on_failure=_raise_failure)):
            return capture
        reason = "compiled layers disagree with the model's own"
    except Exception as error:  # from the model, Dynamo, a compiler or the driver
        reason = f"compiled layers failed a trial: {first_line(error)}"

    for layer, eager_forward in zip(runner.layers, eager_forwards, strict=True):
        layer.forward = eager_forward
    raise UnsupportedLayersError(reason)


def _raise_failure(reason: str) -> None:
    raise UnsupportedLayersError(reason)


def _compile_layer_forward() -> Callable[..., Any]:
    """Returns `_class_forward`, compiled with dynamic shapes."""
    compiled = torch.compile(_class_forward, fullgraph=True, dynamic=True)
    compiled = torch._dynamo.config.patch(cache_size_limit=_MAX_COMPILATIONS)(compiled)

    # Two sizes that happen to be equal now, such as the numbers of tokens and of heads, may differ later.
    shape_config: Any = torch.fx.experimental._config
    return shape_config.patch(use_duck_shape=False)(compiled)


def _class_forward(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls the `forward` of the layer's class, since that of the instance is replaced by `_dispatch_forward`."""
    return type(layer).forward(layer, *args, **kwargs)


def _dispatch_forward(
    eager_forward: Callable[..., Any], compiled_forward: Callable[..., Any], layer: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    """Runs the compiled layer in a pass over a slot cache, and the eager layer in any other."""
    if active_step() is None:
        return eager_forward(*args, **kwargs)
    return compiled_forward(layer, args, kwargs)
