"""Compiles a model's decoder layers for the steps of a static cache. Prefills and training run them as they are.

One layer is compiled rather than the model, so it takes seconds, and the hooks that read features stay outside.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from specalign.kernels.graphs import Capture, choose_capture
from specalign.target import probes
from specalign.target.static_cache import StaticCache, Window
from specalign.utils.errors import first_line

if TYPE_CHECKING:
    from specalign.target.runner import ModelRunner


@torch.inference_mode()
def compile_layers(model: "ModelRunner") -> Capture | str:
    """How this model's steps are captured, or why they cannot be."""
    if model.placement.sharded_over:
        return "the target is sharded"
    if model.placement.linear.name != "stock":
        return "compiled layers need target.linear_kernel=stock"
    if model.tree_unsupported_reason:
        return f"compiled layers need a mask of fixed size, and {model.tree_unsupported_reason}"
    try:
        compiled, capture = _compile(), choose_capture(model.device)
        for index, layer in enumerate(model.layers):
            layer.forward = functools.partial(_forward, layer.forward, compiled, layer, index)
        return capture if _replays_agree(model, capture) else "compiled layers disagree with the model's own"
    except Exception as error:  # from the model, Dynamo, a compiler or the driver
        return f"compiled layers failed a trial: {first_line(error)}"


def _replays_agree(model: "ModelRunner", capture: Capture) -> bool:
    """Each shape comes twice, since a length that was wrongly captured shows only in a replay."""
    tokens, cache = probes.tokens(model).repeat(2)[:9], StaticCache(capture)
    model(tokens[None, :1], cache)
    steps = [model.forward_step(part, cache).logits for part in tokens[1:].split([3, 1, 3, 1])]
    return probes.agree(model, torch.cat(steps, dim=1), model(tokens[None]).logits[:, 1:])


def _compile() -> Callable[..., Any]:
    compiled = torch.compile(_own_forward, fullgraph=True, dynamic=True)
    # Every model in the process compiles the same function, twice each, and the usual limit is eight.
    compiled = torch._dynamo.config.patch(cache_size_limit=256)(compiled)
    # Sizes that happen to be equal now, such as the window's and a head's, must not be taken to stay so.
    shapes: Any = torch.fx.experimental._config
    return shapes.patch(use_duck_shape=False)(compiled)


def _own_forward(layer: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def _forward(
    eager: Callable[..., Any], compiled: Callable[..., Any], layer: nn.Module, index: int, *args: Any, **kwargs: Any
) -> Any:
    window = next((value for value in (*args, *kwargs.values()) if isinstance(value, Window)), None)
    if window is None:
        return eager(*args, **kwargs)

    def own(value: Any) -> Any:
        return window.layers[index] if value is window else value

    return compiled(layer, [own(value) for value in args], {key: own(value) for key, value in kwargs.items()})
