"""Recipes: the inputs that a corpus or a checkpoint was made from. Work is reused only if they are unchanged.

A recipe maps a key to a JSON value. The key is a config key, such as `train.epochs`, or one of the constants here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Recipe = dict[str, Any]

TARGET = "target"
TARGET_TOKENIZER = "target_tokenizer"
TARGET_CHAT_TEMPLATE = "target_chat_template"
TARGET_STOP_TOKENS = "target_stop_tokens"
PROMPTS = "prompts"
ANSWERED_BY = "answered_by"
CORPUS = "corpus"
DRAFT = "draft"
WARM_START = "warm_start"
IMPORTED = "imported"
ROWS_PER_STEP = "rows_per_step"
TEMPLATE_KWARGS = "data.template_kwargs"
DATA_FRACTION = "train.data_fraction"
OPTIMIZER = "train.optimizer"
SYNTHETIC_ROWS = "data.synthetic_rows"
DESCRIBE = "data.describe"
EXTENDS = "extends"  # in an unfinished corpus: the id of the corpus that it will be added to

# A recipe has these keys only if their values are not these.
_DEFAULTS: Recipe = {
    TEMPLATE_KWARGS: {},
    OPTIMIZER: "adamw",
    DATA_FRACTION: 1.0,
    SYNTHETIC_ROWS: 0,
    DESCRIBE: None,
    EXTENDS: None,
}

# The values of these are digests or token ids, which would tell a user nothing.
_OPAQUE_INPUT_WORDING = {
    TARGET: "the target (target.model's weights or config)",
    TARGET_TOKENIZER: "the target's tokenizer",
    TARGET_CHAT_TEMPLATE: "the target's chat template",
    TARGET_STOP_TOKENS: "the target's stop tokens",
    PROMPTS: "the prompts (data.path, data.max_rows)",
    CORPUS: "the corpus",
    EXTENDS: "the corpus that it extends",
    DRAFT: "the draft (draft.model's weights or config)",
    WARM_START: "the start (train.warm_start's weights)",
    IMPORTED: "the imported drafter (imported.model's weights or config)",
}
_WORDING = _OPAQUE_INPUT_WORDING | {
    ANSWERED_BY: "answered by",
    ROWS_PER_STEP: "train.batch_size x train.accumulation_steps",
}

# Files of format version 1 hold these keys. Unlike the wording above, this table must never change.
_VERSION_1_KEYS = {
    "the target (target.model's weights or config)": TARGET,
    "the target's tokenizer": TARGET_TOKENIZER,
    "the target's chat template": TARGET_CHAT_TEMPLATE,
    "the target's stop tokens": TARGET_STOP_TOKENS,
    "the prompts (data.path, data.max_rows)": PROMPTS,
    "answered by": ANSWERED_BY,
    "the corpus": CORPUS,
    "the draft (draft.model's weights or config)": DRAFT,
    "the start (train.warm_start's weights)": WARM_START,
    "the imported drafter (imported.model's weights or config)": IMPORTED,
    "train.batch_size x train.accumulation_steps": ROWS_PER_STEP,
}


def migrate_recipe(recipe: Recipe) -> Recipe:
    """Gives a recipe of format version 1 today's keys. A newer recipe is unchanged."""
    return {_VERSION_1_KEYS.get(key, key): value for key, value in recipe.items()}


def without_defaults(recipe: Recipe) -> Recipe:
    """Leaves out the optional keys that have their default values, as the releases before those keys did."""
    return {key: value for key, value in recipe.items() if key not in _DEFAULTS or value != _DEFAULTS[key]}


def setting_in(recipe: Recipe, key: str) -> Any:
    """Returns a recipe's value for this key, which may be one that `without_defaults` has left out."""
    return (_DEFAULTS | recipe).get(key)


def with_version_1_keys(recipe: Recipe) -> Recipe:
    """Undoes `migrate_recipe`, for a digest that must equal the one that format version 1 stored."""
    old_keys = {new: old for old, new in _VERSION_1_KEYS.items()}
    return {old_keys.get(key, key): value for key, value in recipe.items()}


def wording(key: str) -> str:
    """Returns the name of an input for people."""
    return _WORDING.get(key, key)


@dataclass(frozen=True)
class ChangedInput:
    """Holds an input whose stored value differs from the one that is wanted now."""

    key: str
    stored: Any
    wanted: Any

    def __str__(self) -> str:
        if self.key in _OPAQUE_INPUT_WORDING:
            return f"{wording(self.key)}: changed"
        return f"{wording(self.key)}: was {self.stored}, now {self.wanted}"


def changed_inputs(stored: Recipe, wanted: Recipe) -> list[ChangedInput]:
    """Compares the keys that both recipes have, so that a setting from a later release leaves older work current."""
    stored = _DEFAULTS | stored
    wanted = _DEFAULTS | wanted
    if wanted[OPTIMIZER] == "auto":
        wanted[OPTIMIZER] = stored[OPTIMIZER]  # a checkpoint's recipe has the one that ran
    shared = [key for key in wanted if key in stored]
    return [ChangedInput(key, stored[key], wanted[key]) for key in shared if stored[key] != wanted[key]]


def describe_changes(changes: Sequence[ChangedInput]) -> str:
    """Returns an indented line for each change, to follow a colon."""
    return "".join(f"\n  {change}" for change in changes)
