"""Lists the command-line overrides that make each corpus and drafter, and what each is measured on.

Training budgets are in steps and not in seconds, so that a run can be repeated.
"""

from dataclasses import dataclass

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M"
NUM_NEW_TOKENS = 128


@dataclass(frozen=True)
class EvalSet:
    """Names a file of evaluation prompts, and says how many of them are used."""

    file_name: str
    num_prompts: int


EVAL_SETS = {
    "MT-Bench": EvalSet("mt_bench.jsonl", num_prompts=80),
    "GSM8K": EvalSet("gsm8k_test.jsonl", num_prompts=40),
    "HumanEval": EvalSet("humaneval.jsonl", num_prompts=40),
}

_GENERATE = ["stage=generate", f"generate.max_new_tokens={NUM_NEW_TOKENS}"]
GENERAL_CORPUS = [
    *_GENERATE,
    f"target.model={TARGET}",
    "data.max_rows=2000",
    "data.max_held_out=64",
    # Store the hidden states of every layer that a recipe below reads.
    "eagle.layers=[2,9,16,23,29,30,31]",
    "corpus.feature_cache_gb=18",
]

# The part `screen`: short EAGLE trainings.

# EAGLE-3 as its authors train it, except for their batch size, which would leave this budget only a few steps.
_PAPER = [
    "stage=eagle",
    "eagle.init=random",
    "eagle.train_head=true",
    "eagle.layers=[2,16,29]",
    "eagle.mlp_width=2560",
    "eagle.vocab_size=32000",
    "eagle.unroll_steps=7",
    "eagle.decay=0.8",
    "eagle.loss=kl",
    "eagle.grouped_attention=true",
    "eagle.unreached_weight=1",
    "train.optimizer=adamw",
    "train.loss_vocab_size=null",
    "train.max_grad_norm=0.5",
]

# Each of these changes one thing in EAGLE's default recipe.
_ABLATIONS = {
    "defaults": [],
    **{loss: [f"eagle.loss={loss}"] for loss in ("reverse_kl", "tv", "lk_log", "lk_mix", "ce", "kl+ce")},
    "equal-positions": ["eagle.decay=1.0"],
    "adamw": ["train.optimizer=adamw"],
    "no-regression": ["eagle.state_regression=0"],
    "no-reach-weights": ["eagle.unreached_weight=1"],
    "random-start": ["eagle.init=random"],
    "trained-head": ["eagle.train_head=true"],
    "papers-taps": ["eagle.layers=[2,16,29]"],  # the paper's layers for the auxiliary hidden states
    "targets-mlp": ["eagle.mlp_width=2560"],
    "grouped-attention": ["eagle.grouped_attention=true"],
    "whole-loss": ["train.loss_vocab_size=null"],
    "norms-of-3.1": ["eagle.fc_norm=true", "eagle.norm_output=true"],
}
_ABLATION_BASE = ["stage=eagle", "eagle.unroll_steps=2", "train.num_checkpoints=1", "train.max_steps=100"]

# The paper's recipe at three learning rates. The best on the validation split is compared with specalign's default
# recipe, "ours", which has as many steps as fit into the same training time.
PAPER_RECIPES = {
    f"paper-{rate}": [*_PAPER, f"eagle.learning_rate={rate}", "train.num_checkpoints=1", "train.max_steps=50"]
    for rate in ("1e-4", "3e-4", "1e-3")
}

SCREEN_RECIPES = {
    **{name: [*_ABLATION_BASE, *change] for name, change in _ABLATIONS.items()},
    **PAPER_RECIPES,
    "ours": ["stage=eagle", "train.num_checkpoints=1", "train.max_steps=320"],
}

# The part `train`: one drafter of each method.

METHOD_RECIPES = {
    "eagle": [
        "stage=eagle",
        "eagle.epochs=6",
        "eagle.vocab_size=32000",
        "train.muon_total_decay=2",
        "train.num_checkpoints=6",
    ],
    "dspark": ["stage=dspark", "dspark.epochs=2", "train.num_checkpoints=6"],
    "medusa": ["stage=medusa", "train.num_checkpoints=6"],
    "distill": ["stage=distill", f"draft.model={DRAFT_MODEL}", "train.max_steps=32"],
}

# The part `speed`: each drafter is timed at whichever of these shapes is fastest on the validation prompts.

CANDIDATE_SHAPES = ["auto", "auto+lookup"]
NUM_VALIDATION_PROMPTS = 12
NUM_TIMED_PROMPTS = 4  # of each evaluation set

# The part `adapt`: EAGLE continues training on GSM8K.

# This has at most as many answer tokens as the general corpus.
DOMAIN_CORPUS = [
    *_GENERATE,
    f"target.model={TARGET}",
    "data.max_rows=1500",
    "data.max_held_out=16",
    "generate.batch_size=64",
    "corpus.feature_cache_gb=8",
]
ADAPT_RECIPE = ["stage=eagle", "train.num_checkpoints=1"]

# The part `align`: a draft model is distilled for the large target.

# This has few prompts, since a token of the large target costs five times as much.
LARGE_CORPUS = [*_GENERATE, f"target.model={LARGE_TARGET}", "data.max_rows=360", "data.max_held_out=16"]
ALIGN_RECIPE = ["stage=distill", f"draft.model={DRAFT_MODEL}", "train.num_checkpoints=1"]
ALIGN_CHAIN_LENGTH = 4
NUM_ALIGN_PROMPTS = 6  # of each evaluation set
