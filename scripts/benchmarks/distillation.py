"""Distillation against a plain transformers and peft loop with a live teacher, on a CPU.

The rows, the adapter and the loss are the same. The plain loop computes logits at every position, as is usual.

python scripts/benchmarks/distillation.py runs/default    # a run with a corpus and a draft model
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from benchmarking import print_table, share_machine
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from specalign.cli.compose import build_config
from specalign.data.corpus import HIDDEN_STATES_FOLDER, Corpus
from specalign.data.hidden_state_source import ModelHiddenStates, StoredHiddenStates
from specalign.data.hidden_state_store import HiddenStateStore
from specalign.data.splits import TRAIN
from specalign.data.table import ExampleTable
from specalign.drafters.methods.distill.model import LoraDraft
from specalign.drafters.registry import get_method
from specalign.target.sizes import count_weights
from specalign.training.loop import Trainer
from specalign.training.optimiser import BETAS
from specalign.training.schedule import Schedule
from specalign.workspace.run import Run

CACHED = "specalign, states cached by generate"
Work = Callable[[], list[float]]


def open_run(run_dir: str, num_steps: int) -> tuple[Run, ExampleTable, Schedule]:
    settings = [f"run_dir={run_dir}", f"train.max_steps={num_steps}", "target.device=cpu", "train.precision=fp32"]
    settings += ["distill.loss=kl", "train.loss_vocab_size=null"]  # the plain loop's loss
    run = Run(build_config(["stage=distill", *settings])[0])
    rows = Corpus(run.corpus_folder).examples(TRAIN)
    return run, rows, Schedule(run.config.train, run.config.method("distill"), len(rows), 0)


def with_specalign(run_dir: str, num_steps: int, is_cached: bool) -> Work:
    run, rows, schedule = open_run(run_dir, num_steps)
    target = run.target.head
    store = HiddenStateStore(run.corpus_folder / HIDDEN_STATES_FOLDER if is_cached else None)
    hidden_states = StoredHiddenStates(store, fallback=ModelHiddenStates(run.target))
    torch.manual_seed(0)
    module = LoraDraft(schedule.method, run.draft, target)
    trainer = Trainer(
        get_method("distill"), module, target, hidden_states, run.config.train, torch.arange(target.vocab_size)
    )
    return lambda: [metrics["loss"] for _, metrics in trainer.steps(rows, schedule)]


def with_transformers(run_dir: str, num_steps: int) -> Work:
    run, rows, schedule = open_run(run_dir, num_steps)
    teacher, base = (
        AutoModelForCausalLM.from_pretrained(s.folder, dtype=torch.float32) for s in (run.source, run.draft)
    )
    torch.manual_seed(0)
    adapter = LoraConfig(r=schedule.method.rank, lora_alpha=schedule.method.alpha, target_modules="all-linear")
    student = get_peft_model(base, adapter)
    weights = [weight for weight in student.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, betas=BETAS, weight_decay=0.0, fused=True)

    def step(number: int) -> float:
        batch = [rows[index] for index in schedule.rows(number)]
        ids = pad_sequence([torch.tensor(row.input_ids[:-1]) for row in batch], batch_first=True)
        has_label = pad_sequence([torch.tensor(row.loss_mask[1:]) for row in batch], batch_first=True).bool()
        with torch.no_grad():
            log_p = teacher(ids, use_cache=False).logits[has_label].log_softmax(-1)
        log_q = student(ids, use_cache=False).logits[has_label].log_softmax(-1)
        loss = F.kl_div(log_q, log_p, log_target=True, reduction="batchmean")
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, run.config.train.max_grad_norm)
        optimiser.param_groups[0]["lr"] = schedule.learning_rate(number)
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return lambda: [step(number) for number in range(1, num_steps + 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run_dir")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    options = args.run_dir, args.steps
    results = share_machine(
        {
            "transformers and peft": partial(with_transformers, *options),
            CACHED: partial(with_specalign, *options, True),
            "specalign, states recomputed": partial(with_specalign, *options, False),
        }
    )
    run, rows, schedule = open_run(*options)
    trained = [rows[index] for number in range(1, args.steps + 1) for index in schedule.rows(number)]
    num_labels, plain = sum(sum(row.loss_mask) for row in trained), results["transformers and peft"][1]
    table, flops = [], results[CACHED].flops
    for name, finish in results.items():
        speeds = f"{num_labels / finish.seconds:.1f}", f"{plain / finish.seconds:.2f}"
        table.append([name, finish.machine, *speeds, f"{finish.result[0]:.4f}", f"{finish.result[-1]:.4f}"])
    header = ["", "the machine", "answer tokens/s", "against plain", "first loss", "last loss"]
    print_table(torch.device("cpu"), header, table)
    # The draft's frozen weights are multiplied once forward and once backward, and the teacher's head once.
    target, draft = count_weights(run.source), count_weights(run.draft)
    operations = 4 * draft.layers * sum(len(row.input_ids) - 1 for row in trained)
    operations += num_labels * (4 * (draft.head or draft.embedding) + 2 * (target.head or target.embedding))
    print(f"Limit with cached states: {num_labels * flops / operations:.1f} tokens/s, at {flops / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
