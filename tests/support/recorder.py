"""Imitates the capture and replay of a CUDA graph on a CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# An operation with one of these tags synchronises with the host, which is an error during a CUDA graph capture.
HOST_SYNC_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _synchronises_with_host(operation, args):
    # Indexing is tagged because of boolean masks. With integer indices, the output's shape is known in advance.
    if operation is torch.ops.aten.index.Tensor:
        indices = args[1]
        if all(index is None or index.dtype is torch.long for index in indices):
            return False
    return not HOST_SYNC_TAGS.isdisjoint(operation.tags)


class Recorder(TorchDispatchMode):
    """Records torch operations, and replays them on the same memory and with the same Python scalars.

    As in a CUDA graph, the Python code around the operations does not run again.
    """

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if _synchronises_with_host(operation, args):
            raise RuntimeError(f"{operation} cannot be captured")

        kwargs = kwargs or {}
        outputs = operation(*args, **kwargs)
        self.operations.append((operation, args, kwargs, outputs))
        return outputs

    def replay(self):
        """Runs each operation again, and writes its results into the tensors that it returned when recorded."""
        for operation, args, kwargs, recorded_outputs in self.operations:
            new_outputs = operation(*args, **kwargs)
            for recorded, new in zip(tree_leaves(recorded_outputs), tree_leaves(new_outputs), strict=True):
                if isinstance(recorded, torch.Tensor) and recorded.data_ptr() != new.data_ptr():
                    recorded.copy_(new)


def capture(counts, function):
    """Records a call of `function`, and returns its outputs and a function that replays it.

    The counter `counts` receives the numbers of "captures" and "replays".
    """
    with Recorder() as recorder:
        outputs = function()
    counts["captures"] += 1

    def replay():
        counts["replays"] += 1
        recorder.replay()
        return outputs

    return outputs, replay
