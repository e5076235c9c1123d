"""Loads each model sharded, and compares it with the whole one while the ranks run different numbers of passes."""

import gc
import sys

import tiny
import torch

from specalign.distributed.process_group import ProcessGroup
from specalign.target.placement import Placement
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource


def bytes_in_tensors():
    gc.collect()
    storages = [value.untyped_storage() for value in gc.get_objects() if issubclass(type(value), torch.Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def check(folder, process_group):
    source, before = ModelSource.find(folder), bytes_in_tensors()
    sharded = ModelRunner.load(source, Placement.choose(source, "cpu").sharded(process_group))
    ids = torch.tensor(tiny.random_prompts(1, seed=process_group.rank))
    with sharded.independent_passes():
        outputs = [sharded(ids).logits for _ in range(1 + 2 * process_group.rank)]
    held = bytes_in_tensors() - before - sum(output.nbytes for output in outputs)
    torch.testing.assert_close(outputs[-1], tiny.load(folder, linear="stock")(ids).logits, rtol=0, atol=1e-5)
    before = bytes_in_tensors()
    unsharded = tiny.load(folder)
    share = held / (bytes_in_tensors() - before)
    del unsharded
    sys.stdout.write(f"share {share:.3f} {folder}\n")


if __name__ == "__main__":
    process_group = ProcessGroup.join()
    for folder in sys.argv[1:]:
        check(folder, process_group)
    process_group.finish()
