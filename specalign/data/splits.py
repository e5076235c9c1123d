"""Divides prompts among three splits: train, validation (to choose a checkpoint) and test (to report on)."""

from collections.abc import Collection, Sequence

from specalign.data.prompts import Prompt
from specalign.utils.errors import require

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"

_MIN_GROUPS = 3  # one for each split


def num_held_out(num_prompts: int, fraction: float, most: int) -> int:
    """Returns the size of the validation split, which is also that of the test split."""
    most_that_leaves_one_to_train = (num_prompts - 1) // 2
    return max(1, min(round(fraction * num_prompts), most, most_that_leaves_one_to_train))


def assign_splits(
    prompts: Sequence[Prompt], fraction: float, max_held_out: int, reserved: Collection[str] = ()
) -> list[str]:
    """Returns the split of each prompt.

    Prompts are grouped by the key of their chat's first turn, so duplicates, and the turns of one chat, stay together.
    Keys are digests, so sorting them shuffles the groups without a seed. Validation and test each take `fraction` of
    the groups. A group with a key in `reserved` goes to test as well, unless such groups are most of the data.
    """
    group_of_prompt = [prompt.first_turn_key or prompt.key for prompt in prompts]
    groups = set(group_of_prompt)
    require(
        len(groups) >= _MIN_GROUPS,
        f"There are {len(groups)} distinct prompt(s), and training, validation and test need one each. Give more "
        "data, or raise data.max_rows.",
    )

    reserved_groups = {group for prompt, group in zip(prompts, group_of_prompt, strict=True) if prompt.key in reserved}
    unreserved_groups = groups - reserved_groups
    has_enough_unreserved = len(unreserved_groups) >= max(_MIN_GROUPS, len(groups) / 2)
    ordered_groups = sorted(unreserved_groups if has_enough_unreserved else groups)

    count = num_held_out(len(ordered_groups), fraction, max_held_out)
    split_of_group = dict.fromkeys(groups, TEST)
    split_of_group |= dict.fromkeys(ordered_groups[count : 2 * count], VALIDATION)
    split_of_group |= dict.fromkeys(ordered_groups[2 * count :], TRAIN)
    return [split_of_group[group] for group in group_of_prompt]
