"""Runs several specalign commands on the same ranks, which saves starting the ranks for each.

The argument is a JSON list of commands, each a list of settings. A command may begin with a fault to inject:
`nan:RANK:STEP` makes that rank's gradients NaN in that training step, and `stop:RANK:STEP` sends it SIGTERM.
"""

import json
import os
import signal
import sys
from contextlib import ExitStack, suppress
from unittest.mock import patch

import torch

from specalign.cli.compose import compose_command
from specalign.distributed.process_group import ProcessGroup
from specalign.export import check
from specalign.stages.pipeline import run_pipeline
from specalign.training import zero
from specalign.training.loop import Trainer
from specalign.utils.signals import Stopped
from specalign.utils.startup import freeze_gc


def inject_fault(fault):
    """Returns a context manager in which the trainer suffers the fault `KIND:RANK:STEP`."""
    kind, rank, step = fault.split(":")
    compute_loss = Trainer._outcome

    def compute_loss_with_fault(trainer, batch, context):
        output = compute_loss(trainer, batch, context)

        is_faulty_rank = trainer.process_group.rank == int(rank)
        is_faulty_step = trainer.progress.step + 1 == int(step)
        is_training = torch.is_grad_enabled()
        if is_faulty_rank and is_faulty_step and is_training:
            if kind == "stop":
                os.kill(os.getpid(), signal.SIGTERM)
            else:
                # The loss stays finite, so the trainer must check the gradients to find this.
                output.loss.register_hook(lambda gradient: gradient * torch.nan)
        return output

    return patch.object(Trainer, "_outcome", compute_loss_with_fault)


def run(command, process_group):
    """Runs one command on the CPU, with the fault that it begins with, if any."""
    with ExitStack() as stack:
        begins_with_fault = "=" not in command[0]
        if begins_with_fault:
            stack.enter_context(inject_fault(command[0]))
            stack.enter_context(suppress(Stopped))
            command = command[1:]

        composed = compose_command(["target.device=cpu", *command])
        run_pipeline(composed, process_group)


if __name__ == "__main__":
    process_group = ProcessGroup.join()
    freeze_gc()
    # As with a real drafter, the gradients then fill several buckets, and some tensors are larger than a bucket.
    zero.BUCKET_SIZE = 5000
    # Check exports in this process, as conftest.py does. `test_each_launcher_starts_two_ranks` runs the real check.
    check.check_in_new_process = check.check

    for command in json.loads(sys.argv[1]):
        run(command, process_group)
    process_group.finish()
