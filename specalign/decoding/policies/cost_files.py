"""Keeps the cost model's timings in a JSON file for each model, so that a machine measures them only once."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from specalign.decoding.policies.cost_measurement import measure_draft_cost, measure_target_cost
from specalign.decoding.policies.cost_model import CostModel, DraftCost, TargetCost
from specalign.decoding.proposer import Proposer
from specalign.target.placement import COMPRESSED
from specalign.target.runner import ModelRunner
from specalign.utils.digests import digest
from specalign.utils.errors import UserError, first_line
from specalign.utils.files import read_versioned, write_json
from specalign.utils.machine import describe_hardware, describe_software
from specalign.utils.paths import cache_folder

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
# The environment variable that overrides the folder of the files.
FOLDER_VARIABLE = "SPECALIGN_COSTS"

# A file's key for each field of `TargetCost` and `DraftCost`.
_STORED_KEYS = {
    "token_counts": "sizes",
    "seconds": "seconds",
    "seconds_per_cached_token": "per_context",
    "seconds_per_attended_pair": "per_pair",
    "first_level_seconds": "first",
    "next_level_seconds": "step",
    "catch_up_seconds": "token",
    "extra_row_share": "extra_row_share",
}
_FIELD_NAMES = {key: name for name, key in _STORED_KEYS.items()}

CostT = TypeVar("CostT", TargetCost, DraftCost)


def load_costs(target: ModelRunner, proposers: Sequence[Proposer]) -> CostModel:
    """Returns the cost model of a target and its drafters, first measuring whatever has no file yet."""
    # A file is named by the digest of its key, so other hardware, libraries, kernels or models get new timings.
    kernels = (target.placement.linear.name, target.layer_path.name, str(target.placement.dtype))
    target_key = [describe_hardware(target.device), describe_software(), kernels, target.source.fingerprint]
    target_cost = _read_or_measure(
        TargetCost,
        key=target_key,
        measure=partial(measure_target_cost, target),
        description=f"a pass of {target.source.name}",
    )

    compression = [COMPRESSED] if target.placement.drafter_path.name == COMPRESSED else []
    draft_costs = []
    for proposer in proposers:
        draft_cost = _read_or_measure(
            DraftCost,
            key=[target_key, type(proposer).__name__, repr(proposer.cost_key), *compression],
            measure=partial(measure_draft_cost, target, proposer),
            description="a draft",
        )
        draft_costs.append(draft_cost)
    return CostModel(target_cost, draft_costs)


def _read_or_measure(cost_class: type[CostT], key: Any, measure: Callable[[], CostT], description: str) -> CostT:
    """Reads the cost stored under `key`. If its file is missing or damaged, measures the cost and writes the file."""
    folder = Path(os.environ.get(FOLDER_VARIABLE) or cache_folder() / "costs")
    file = folder / f"{digest(key)}.json"
    if file.exists():
        try:
            stored = _migrate(read_versioned(file, FORMAT_VERSION)["cost"])
            return cost_class(**{_FIELD_NAMES[key]: stored[key] for key in stored})
        except (UserError, KeyError, TypeError, ZeroDivisionError) as error:
            log.warning("%s cannot be read as a cost model, so it is replaced: %s", file, first_line(error))

    log.info("Timing %s for the adaptive draft policy. Delete %s to have it timed again.", description, file)
    cost = measure()
    stored = {_STORED_KEYS[name]: value for name, value in asdict(cost).items()}
    try:
        write_json(file, {"format_version": FORMAT_VERSION, "of": description, "cost": stored})
    except OSError as error:
        log.warning(
            "The timings cannot be kept, so they are measured at every start: %s. Set %s.",
            first_line(error),
            FOLDER_VARIABLE,
        )
    return cost


def _migrate(stored: dict[str, Any]) -> dict[str, Any]:
    """Completes a drafter's timings of version 1, in which a further sequence was taken to cost one token's time."""
    if "first" in stored and "extra_row_share" not in stored:
        return stored | {"extra_row_share": min(1.0, stored["token"] / stored["first"])}
    return stored
