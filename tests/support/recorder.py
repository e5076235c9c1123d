"""What a CUDA graph does, on a CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

NEEDS_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Recorder(TorchDispatchMode):
    """Repeats operations on the same memory and with the same host values, and runs none of the Python around them."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        is_plain_index = operation is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype is torch.long for index in args[1]
        )
        if NEEDS_THE_HOST & set(operation.tags) and not is_plain_index:
            raise RuntimeError(f"{operation} cannot be captured")
        outputs = operation(*args, **(kwargs or {}))
        self.operations.append((operation, args, kwargs or {}, outputs))
        return outputs

    def replay(self):
        for operation, args, kwargs, outputs in self.operations:
            for old, new in zip(tree_leaves(outputs), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def capture(counts, function):
    with Recorder() as recorder:
        outputs = function()
    counts["captures"] += 1

    def replay():
        counts["replays"] += 1
        recorder.replay()
        return outputs

    return outputs, replay
