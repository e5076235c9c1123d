"""Which prompts train, which choose among checkpoints, and which are reported on."""

from collections.abc import Collection, Sequence

from specalign.data.prompts import Prompt
from specalign.utils.errors import require

TRAIN, VALIDATION, TEST = "train", "validation", "test"


def num_held_out(num_prompts: int, fraction: float, most: int) -> int:
    """For validation, and as many again for test."""
    return max(1, min(round(fraction * num_prompts), most, (num_prompts - 1) // 2))


def assign_splits(
    prompts: Sequence[Prompt], fraction: float, max_held_out: int, reserved: Collection[str] = ()
) -> list[str]:
    """A split for each prompt, decided by its family's key, so duplicates and turns stay together and no seed counts.

    Validation and test each take `fraction` of the distinct prompts. The `reserved` ones go to test as well, unless
    they are most of the data.
    """
    families = [prompt.family or prompt.key for prompt in prompts]
    distinct = set(families)
    require(
        len(distinct) >= 3,
        f"There are {len(distinct)} distinct prompt(s), and training, validation and test need one each. Give more "
        "data, or raise data.max_rows.",
    )
    free = distinct - {family for prompt, family in zip(prompts, families, strict=True) if prompt.key in reserved}
    ordered = sorted(free if len(free) >= max(3, len(distinct) / 2) else distinct)
    count = num_held_out(len(ordered), fraction, max_held_out)
    splits = dict.fromkeys(ordered[count : 2 * count], VALIDATION) | dict.fromkeys(ordered[2 * count :], TRAIN)
    return [splits.get(family, TEST) for family in families]
