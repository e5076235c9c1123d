"""Loads each model that is named in the arguments sharded across the ranks, and compares it with the unsharded model.

Each rank checks its logits, and prints `share FRACTION MODEL`, the fraction of the model's memory that it holds.
"""

import gc
import sys

import tiny
import torch

from specalign.distributed.process_group import ProcessGroup
from specalign.target.placement import Placement
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource


def bytes_in_tensors():
    """Returns the memory of all live tensors in this process. A storage that tensors share counts once."""
    gc.collect()
    storages = [value.untyped_storage() for value in gc.get_objects() if issubclass(type(value), torch.Tensor)]
    bytes_by_address = {storage.data_ptr(): storage.nbytes() for storage in storages}
    return sum(bytes_by_address.values())


def check(folder, process_group):
    source = ModelSource.find(folder)
    bytes_before = bytes_in_tensors()
    placement = Placement.choose(source, device="cpu").sharded(process_group)
    sharded = ModelRunner.load(source, placement)

    # The ranks run different numbers of forward passes, as they do when their answers differ in length.
    input_ids = torch.tensor(tiny.random_prompts(1, seed=process_group.rank))
    num_passes = 1 + 2 * process_group.rank
    with sharded.independent_passes():
        logits_by_pass = [sharded(input_ids).logits for _ in range(num_passes)]
    logits_bytes = sum(logits.nbytes for logits in logits_by_pass)
    sharded_bytes = bytes_in_tensors() - bytes_before - logits_bytes

    expected_logits = tiny.load(folder, linear="stock")(input_ids).logits
    torch.testing.assert_close(logits_by_pass[-1], expected_logits, rtol=0, atol=1e-5)

    bytes_before = bytes_in_tensors()
    unsharded = tiny.load(folder)
    unsharded_bytes = bytes_in_tensors() - bytes_before
    del unsharded

    # One write for the whole line, so that the ranks' lines do not interleave.
    sys.stdout.write(f"share {sharded_bytes / unsharded_bytes:.3f} {folder}\n")


if __name__ == "__main__":
    process_group = ProcessGroup.join()
    for folder in sys.argv[1:]:
        check(folder, process_group)
    process_group.finish()
