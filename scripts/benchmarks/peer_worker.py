"""Runs speculators' own trainer on a CPU, for peer.py. It needs that package's Python environment.

Arguments: a JSON file for the cost of the training, and then the flags of `speculators train`.
"""

import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from speculators.train import cli, trainer
from speculators.train.config import TrainConfig


def main(cost_file: Path, flags: list[str]) -> None:
    config = TrainConfig.resolve(flags)
    start_time = time.process_time()

    def run_training(self: Any) -> None:
        """Stops at --max-steps, and leaves out the validation and the checkpoint of each epoch."""
        label_counts = []
        self.model.register_forward_pre_hook(
            lambda _, __, batch: label_counts.append(int(batch["loss_mask"].sum())), with_kwargs=True
        )
        for epoch in itertools.count():
            self.train_epoch(epoch)
            if self.global_step >= self.config.max_steps:
                break

        cost = {"seconds": time.process_time() - start_time, "num_tokens": sum(label_counts)}
        self.checkpointer.save_checkpoint(self.model, self.optimizers, 0)
        cost_file.write_text(json.dumps(cost))

    with (
        mock.patch.object(trainer.Trainer, "run_training", run_training),
        mock.patch.object(trainer, "get_local_rank", lambda: "cpu"),
        mock.patch.object(torch.accelerator, "synchronize", lambda: None),
        # PyTorch's Muon orthogonalises in bf16, which most CPUs emulate a hundred times slower than fp32.
        mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone),
    ):
        cli.main(config)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
