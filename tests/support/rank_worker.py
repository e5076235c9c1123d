"""Runs several commands on the same ranks, which saves starting them for each. The argument is a JSON list of them.

A command may begin with a fault to inject: `nan:RANK:STEP` or `stop:RANK:STEP`.
"""

import json
import os
import signal
import sys
from contextlib import ExitStack, suppress
from unittest.mock import patch

import torch

from specalign.cli.compose import build_config
from specalign.distributed.process_group import ProcessGroup
from specalign.export import check
from specalign.stages.pipeline import run_pipeline
from specalign.training import zero
from specalign.training.loop import Trainer
from specalign.utils.signals import Stopped
from specalign.utils.startup import freeze_gc


def faulty(kind, rank, step):
    original = Trainer._outcome

    def outcome(trainer, batch, *arguments):
        result = original(trainer, batch, *arguments)
        if (trainer.process_group.rank, trainer.progress.step + 1) == (
            int(rank),
            int(step),
        ) and torch.is_grad_enabled():
            if kind == "stop":
                os.kill(os.getpid(), signal.SIGTERM)
            else:
                # The loss stays finite, so only a look at the gradients can find this.
                result.loss.register_hook(lambda gradient: gradient * torch.nan)
        return result

    return patch.object(Trainer, "_outcome", outcome)


def run(command, process_group):
    with ExitStack() as context:
        if "=" not in command[0]:
            context.enter_context(faulty(*command[0].split(":")))
            context.enter_context(suppress(Stopped))
            command = command[1:]
        run_pipeline(*build_config(["target.device=cpu", *command]), process_group)


if __name__ == "__main__":
    process_group = ProcessGroup.join()
    freeze_gc()
    # As in a real drafter, gradients fill several buckets, and some tensors are larger than one.
    zero.BUCKET_SIZE = 5000
    # As in conftest.py. The launchers' test exports with the real one.
    check.check_in_new_process = check.check
    for command in json.loads(sys.argv[1]):
        run(command, process_group)
    process_group.finish()
