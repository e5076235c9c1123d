"""Times distillation against a plain transformers and peft loop that runs the teacher at every step, on a CPU.

python scripts/benchmarks/distillation.py runs/default

Both use the same examples, adapter and loss. The plain loop computes logits at every position, as is usual.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from benchmarking import CPU, count_head_weights, format_gflops, print_table
from peft import LoraConfig, get_peft_model
from time_slicing import run_time_sliced
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from specalign.cli.compose import compose_command
from specalign.data.corpus import HIDDEN_STATES_FOLDER, Corpus
from specalign.data.example import Example
from specalign.data.hidden_state_source import ModelHiddenStates, StoredHiddenStates
from specalign.data.hidden_state_store import HiddenStateStore
from specalign.data.splits import TRAIN
from specalign.data.table import ExampleTable
from specalign.drafters.methods.distill.model import LoraDraft
from specalign.drafters.methods.distill.settings import Settings
from specalign.drafters.registry import get_method
from specalign.target.sizes import count_weights
from specalign.target.source import ModelSource
from specalign.training.loop import Trainer
from specalign.training.optimiser import BETAS
from specalign.training.schedule import Schedule
from specalign.workspace.run import Run

# The rows of the table.
PLAIN_LOOP = "transformers and peft"
CACHED = "specalign, states cached by generate"
RECOMPUTED = "specalign, states recomputed"

# Trains, and returns the loss of each step.
Train = Callable[[], list[float]]


@dataclass(frozen=True)
class TrainingSetup:
    """Holds what all the trainings have in common."""

    run: Run
    draft: ModelSource
    settings: Settings
    examples: ExampleTable
    schedule: Schedule

    @classmethod
    def open(cls, run_dir: str, num_steps: int) -> "TrainingSetup":
        """Opens a run, with settings that give specalign the plain loop's precision and loss."""
        overrides = [
            "stage=distill",
            f"run_dir={run_dir}",
            f"train.max_steps={num_steps}",
            "target.device=cpu",
            "train.precision=fp32",
            "distill.loss=kl",
            "train.loss_vocab_size=null",
        ]
        config = compose_command(overrides).config
        run = Run(config)
        settings = config.method("distill")
        assert isinstance(settings, Settings)
        assert run.draft is not None  # stage=distill requires one

        examples = Corpus(run.corpus_folder).examples(TRAIN)
        schedule = Schedule(config.train, settings, num_rows=len(examples), seed=0)
        return cls(run, run.draft, settings, examples, schedule)

    @property
    def steps(self) -> range:
        return range(1, self.schedule.num_steps + 1)

    def batch(self, step: int) -> list[Example]:
        return [self.examples[index] for index in self.schedule.rows(step)]


def prepare_specalign(run_dir: str, num_steps: int, use_cached_states: bool) -> Train:
    """Builds specalign's trainer, which either reads the target's hidden states from disk or recomputes them."""
    setup = TrainingSetup.open(run_dir, num_steps)
    run = setup.run
    head = run.target.head
    store = HiddenStateStore(run.corpus_folder / HIDDEN_STATES_FOLDER if use_cached_states else None)
    hidden_states = StoredHiddenStates(store, fallback=ModelHiddenStates(run.target))

    torch.manual_seed(0)
    trainer = Trainer(
        method=get_method("distill"),
        module=LoraDraft(setup.settings, setup.draft, head),
        target=head,
        source=hidden_states,
        settings=run.config.train,
        ranking=torch.arange(head.vocab_size),
    )
    return lambda: [metrics["loss"] for _, metrics in trainer.steps(setup.examples, setup.schedule)]


def prepare_plain_loop(run_dir: str, num_steps: int) -> Train:
    """Builds the usual distillation loop, with the target as the teacher and a LoRA draft model as the student."""
    setup = TrainingSetup.open(run_dir, num_steps)
    teacher = AutoModelForCausalLM.from_pretrained(setup.run.source.folder, dtype=torch.float32)
    draft_model = AutoModelForCausalLM.from_pretrained(setup.draft.folder, dtype=torch.float32)

    torch.manual_seed(0)
    lora_config = LoraConfig(r=setup.settings.rank, lora_alpha=setup.settings.alpha, target_modules="all-linear")
    student = get_peft_model(draft_model, lora_config)
    parameters = [parameter for parameter in student.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(parameters, betas=BETAS, weight_decay=0.0, fused=True)

    def train_step(step: int) -> float:
        batch = setup.batch(step)
        input_ids = pad_sequence([torch.tensor(example.input_ids[:-1]) for example in batch], batch_first=True)
        has_label = pad_sequence([torch.tensor(example.loss_mask[1:]) for example in batch], batch_first=True).bool()

        with torch.no_grad():
            teacher_log_probs = teacher(input_ids, use_cache=False).logits[has_label].log_softmax(-1)
        student_log_probs = student(input_ids, use_cache=False).logits[has_label].log_softmax(-1)
        loss = F.kl_div(student_log_probs, teacher_log_probs, log_target=True, reduction="batchmean")
        loss.backward()

        torch.nn.utils.clip_grad_norm_(parameters, setup.run.config.train.max_grad_norm)
        optimiser.param_groups[0]["lr"] = setup.schedule.learning_rate(step)
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return lambda: [train_step(step) for step in setup.steps]


def count_operations(setup: TrainingSetup, num_input_tokens: int, num_labels: int) -> int:
    """Counts the FLOPs of training on cached hidden states, at two for each weight and token in a matrix product.

    The draft model's frozen weights are multiplied once forward and once backward, and the target's LM head once.
    """
    draft_counts = count_weights(setup.draft)
    target_counts = count_weights(setup.run.source)
    per_input_token = 4 * draft_counts.layers
    per_label = 4 * count_head_weights(draft_counts) + 2 * count_head_weights(target_counts)
    return per_input_token * num_input_tokens + per_label * num_labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_dir", help="a run that has a corpus and a draft model")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    results = run_time_sliced(
        {
            PLAIN_LOOP: partial(prepare_plain_loop, args.run_dir, args.steps),
            CACHED: partial(prepare_specalign, args.run_dir, args.steps, use_cached_states=True),
            RECOMPUTED: partial(prepare_specalign, args.run_dir, args.steps, use_cached_states=False),
        }
    )

    setup = TrainingSetup.open(args.run_dir, args.steps)
    examples = [example for step in setup.steps for example in setup.batch(step)]
    num_labels = sum(sum(example.loss_mask) for example in examples)
    num_input_tokens = sum(len(example.input_ids) - 1 for example in examples)

    rows = []
    for name, result in results.items():
        losses = result.output
        rows.append(
            [
                name,
                format_gflops(result.flops),
                f"{num_labels / result.seconds:.1f}",
                f"{results[PLAIN_LOOP].seconds / result.seconds:.2f}",
                f"{losses[0]:.4f}",
                f"{losses[-1]:.4f}",
            ]
        )
    print_table(CPU, ["", "the machine", "answer tokens/s", "against plain", "first loss", "last loss"], rows)

    flops = results[CACHED].flops
    min_seconds = count_operations(setup, num_input_tokens, num_labels) / flops
    print(f"Limit with cached states: {num_labels / min_seconds:.1f} tokens/s, at {format_gflops(flops)}")


if __name__ == "__main__":
    main()
