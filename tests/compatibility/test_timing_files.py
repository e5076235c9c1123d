"""A drafter's timing file of format version 1 is migrated when it is read, and the drafter is not timed again."""

import json

import pytest
import tiny

from specalign.decoding.lookup import LookupProposer
from specalign.decoding.policies import cost_files
from specalign.decoding.policies.cost_model import DraftCost


# In version 1, a further sequence cost one token's time, and never more than a draft of its own.
@pytest.mark.parametrize(("token_seconds", "extra_row_share"), [(0.125, 0.25), (2.0, 1.0)])
def test_version_1_gets_its_extra_row_share(zoo, tmp_path, monkeypatch, token_seconds, extra_row_share):
    target = zoo.target("llama")
    proposers = [LookupProposer()]

    # A file's name is a digest, so today's code writes the file first.
    monkeypatch.setenv(cost_files.FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(cost_files, "measure_target_cost", lambda *_: tiny.COSTS.target)
    monkeypatch.setattr(cost_files, "measure_draft_cost", lambda *_: tiny.COSTS.drafters[0])
    cost_files.load_costs(target, proposers)
    (file,) = (path for path in tmp_path.iterdir() if json.loads(path.read_text())["of"] == "a draft")

    version_1 = {"format_version": 1, "of": "a draft", "cost": {"first": 0.5, "step": 0.25, "token": token_seconds}}
    file.write_text(json.dumps(version_1))
    monkeypatch.setattr(cost_files, "measure_draft_cost", lambda *_: pytest.fail("the drafter was timed again"))

    (cost,) = cost_files.load_costs(target, proposers).drafters
    assert cost == DraftCost(
        first_level_seconds=0.5,
        next_level_seconds=0.25,
        catch_up_seconds=token_seconds,
        extra_row_share=extra_row_share,
    )
    assert json.loads(file.read_text()) == version_1
