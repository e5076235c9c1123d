"""Divides prompts among three splits: train, validation (to choose a checkpoint) and test (to report on)."""

import numpy as np
from numpy.typing import NDArray

from specalign.utils.errors import require

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"

_MIN_GROUPS = 3  # one for each split


def num_held_out(num_prompts: int, fraction: float, most: int) -> int:
    """Returns the size of the validation split, which is also that of the test split."""
    most_that_leaves_one_to_train = (num_prompts - 1) // 2
    return max(1, min(round(fraction * num_prompts), most, most_that_leaves_one_to_train))


def assign_splits(first_turn_keys: NDArray, is_reserved: NDArray, fraction: float, max_held_out: int) -> NDArray:
    """Returns the name of each prompt's split.

    Prompts are grouped by the key of their chat's first turn, so duplicates, and the turns of one chat, stay together.
    Keys are digests, so sorting them shuffles the groups without a seed. Validation and test each take `fraction` of
    the groups. A group with a reserved prompt goes to test as well, unless such groups are most of the data.
    """
    groups, group_of_prompt = np.unique(first_turn_keys, return_inverse=True)
    require(
        len(groups) >= _MIN_GROUPS,
        f"There are {len(groups)} distinct prompt(s), and training, validation and test need one each. Give more "
        "data, or raise data.max_rows.",
    )

    all_groups = np.arange(len(groups))
    unreserved_groups = np.setdiff1d(all_groups, group_of_prompt[is_reserved])
    has_enough_unreserved = len(unreserved_groups) >= max(_MIN_GROUPS, len(groups) / 2)
    ordered_groups = unreserved_groups if has_enough_unreserved else all_groups

    count = num_held_out(len(ordered_groups), fraction, max_held_out)
    split_of_group = np.empty(len(groups), object)
    split_of_group[:] = TEST
    split_of_group[ordered_groups[count : 2 * count]] = VALIDATION
    split_of_group[ordered_groups[2 * count :]] = TRAIN
    return split_of_group[group_of_prompt]
