"""The settings of every corpus and drafter. Budgets are in steps and not in seconds, so that a run can be repeated."""

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
NUM_NEW_TOKENS = 128
_GENERATE = ["stage=generate", f"generate.max_new_tokens={NUM_NEW_TOKENS}"]
CORPUS = [
    *_GENERATE,
    f"target.model={TARGET}",
    "data.max_rows=2000",
    "data.max_held_out=64",
    # Every layer that a recipe below reads.
    "eagle.layers=[2,9,16,23,29,30,31]",
    "corpus.feature_cache_gb=18",
]
# Each set's file, and how many of its prompts are used.
SETS = {"MT-Bench": ("mt_bench.jsonl", 80), "GSM8K": ("gsm8k_test.jsonl", 40), "HumanEval": ("humaneval.jsonl", 40)}
TIMED_PROMPTS = 4  # of each set

# EAGLE-3 as its authors train it, but for their batch size, which would leave this budget a handful of steps.
PAPER = [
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
    "train.loss_vocab_size=null",
    "train.max_grad_norm=0.5",
]

_SHORT = ["train.num_checkpoints=1", "train.max_steps=100"]
# Each of these changes one thing in EAGLE's default recipe.
_CHANGES = {
    "defaults": [],
    **{loss: [f"eagle.loss={loss}"] for loss in ("reverse_kl", "tv", "lk_log", "lk_mix", "ce", "kl+ce")},
    "equal-positions": ["eagle.decay=1.0"],
    "random-start": ["eagle.init=random"],
    "trained-head": ["eagle.train_head=true"],
    "papers-taps": ["eagle.layers=[2,16,29]"],
    "targets-mlp": ["eagle.mlp_width=2560"],
    "grouped-attention": ["eagle.grouped_attention=true"],
    "whole-loss": ["train.loss_vocab_size=null"],
    "norms-of-3.1": ["eagle.fc_norm=true", "eagle.norm_output=true"],
}
SCREEN = {name: ["stage=eagle", "eagle.unroll_steps=2", *_SHORT, *change] for name, change in _CHANGES.items()}
# These and "ours" take the same time to train. The paper's best on the validation split is measured against ours.
TUNED = {
    f"paper-{rate}": [*PAPER, f"eagle.learning_rate={rate}", "train.num_checkpoints=1", "train.max_steps=50"]
    for rate in ("1e-4", "3e-4", "1e-3")
}
SCREEN |= TUNED | {"ours": ["stage=eagle", "train.num_checkpoints=1", "train.max_steps=320"]}

TRAINED = {
    "eagle": ["stage=eagle", "train.num_checkpoints=9"],
    "dspark": ["stage=dspark", "dspark.epochs=2", "train.num_checkpoints=6"],
    "medusa": ["stage=medusa", "train.num_checkpoints=6"],
    "distill": ["stage=distill", "draft.model=HuggingFaceTB/SmolLM2-135M", "train.max_steps=32"],
}
# The shapes that are timed on the validation rows, to choose one.
SELECTION_ROWS = 6
SHAPES = {
    "eagle": ["chain:2", "chain:3", "tree:3x2", "tree:5x2", "tree:5x3", "tree:7x3"],
    "dspark": ["chain:2", "tree:3x2", "tree:5x3"],
    "medusa": ["tree:3x2", "tree:5x3"],
    "distill": ["chain:1", "chain:3"],
}

# Few rows, since a token costs five times as much.
LARGE_CORPUS = [*_GENERATE, f"target.model={LARGE_TARGET}", "data.max_rows=200", "data.max_held_out=8"]
ALIGNED = ["stage=distill", "draft.model=HuggingFaceTB/SmolLM2-135M", "train.num_checkpoints=1"]
ALIGNED_CHAIN = 4  # its length
ALIGNED_PROMPTS = 6  # of each set

# As many answer tokens as the general corpus has, at most.
DOMAIN_CORPUS = [
    *_GENERATE,
    f"target.model={TARGET}",
    "data.max_rows=1500",
    "data.max_held_out=16",
    "generate.batch_size=64",
    "corpus.feature_cache_gb=8",
]
ADAPTED = ["stage=eagle", "train.num_checkpoints=1"]
