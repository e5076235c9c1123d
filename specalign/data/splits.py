"""Divides prompts among three splits: train, validation (to choose a checkpoint) and test (to report on)."""

import numpy as np
from numpy.typing import NDArray

from specalign.utils.errors import require

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"

MIN_GROUPS = 3  # one for each split


def num_held_out(num_prompts: int, fraction: float, most: int) -> int:
    """Returns the size of the validation split, which is also that of the test split."""
    most_that_leaves_one_to_train = (num_prompts - 1) // 2
    return max(1, min(round(fraction * num_prompts), most, most_that_leaves_one_to_train))


def assign_splits(
    first_turn_keys: NDArray, is_reserved: NDArray, fraction: float, max_held_out: int, num_synthetic: int = 0
) -> NDArray:
    """Returns the name of each prompt's split.

    Prompts are grouped by the key of their chat's first turn, so duplicates, and the turns of one chat, stay together.
    Keys are digests, so sorting them shuffles the groups without a seed. Validation and test each take `fraction` of
    the groups. A group with a reserved prompt goes to test as well, unless such groups are most of the data.

    `num_synthetic` further prompts will only be trained on. Validation and test then take their share from these
    prompts too, up to a third each.
    """
    groups, group_of_prompt = np.unique(first_turn_keys, return_inverse=True)
    require(
        len(groups) >= MIN_GROUPS,
        f"There are {len(groups)} distinct prompt(s), and training, validation and test need one each. Give more "
        "data, or raise data.max_rows.",
    )

    all_groups = np.arange(len(groups))
    unreserved_groups = np.setdiff1d(all_groups, group_of_prompt[is_reserved])
    has_enough_unreserved = len(unreserved_groups) >= max(MIN_GROUPS, len(groups) / 2)
    ordered_groups = unreserved_groups if has_enough_unreserved else all_groups

    count = num_held_out(len(ordered_groups), fraction, max_held_out)
    count_of_all = num_held_out(len(ordered_groups) + num_synthetic, fraction, max_held_out)
    count = max(count, min(count_of_all, len(ordered_groups) // MIN_GROUPS))

    split_of_group = all_in(TEST, len(groups))
    _divide(split_of_group, ordered_groups, count)
    return split_of_group[group_of_prompt]


def extend_splits(
    first_turn_keys: NDArray, known: NDArray, is_reserved: NDArray, fraction: float, max_held_out: int
) -> NDArray:
    """Returns each prompt's split, where `known` has those that must stay and None for the others.

    A prompt follows the known ones of its group. The new groups are held out at the rate that all the groups together
    would be, so that validation and test keep up with new traffic.
    """
    groups, group_of_prompt = np.unique(first_turn_keys, return_inverse=True)
    is_known = known.astype(bool)
    split_of_group = all_in(TEST, len(groups))
    split_of_group[group_of_prompt[is_known]] = known[is_known]

    new_groups = np.setdiff1d(np.arange(len(groups)), group_of_prompt[is_known | is_reserved])
    _divide(split_of_group, new_groups, round(len(new_groups) * min(fraction, max_held_out / len(groups))))
    return np.where(is_known, known, split_of_group[group_of_prompt])


def all_in(split: str | None, count: int) -> NDArray:
    """Returns an array that has this split `count` times."""
    splits = np.empty(count, object)
    splits[:] = split
    return splits


def _divide(split_of_group: NDArray, groups: NDArray, count: int) -> None:
    """Leaves the first `count` of these groups in the test split, and assigns the others."""
    split_of_group[groups[count : 2 * count]] = VALIDATION
    split_of_group[groups[2 * count :]] = TRAIN
