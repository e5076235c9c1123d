"""Checks that run.json and a partial corpus's plan.json keep their keys, and that format version 1 is still read."""

import json
import shutil

import runs

from specalign.config.remembered import read_run_file, write_run_file
from specalign.data import recipe as inputs
from specalign.generation.partial_corpus import PartialCorpus

STOPPED_RUN = runs.ROOT / "tests" / "compatibility" / "released" / "6742450" / "stopped"


def test_a_released_run_file_is_written_back_unchanged(tmp_path):
    remembered = read_run_file(STOPPED_RUN / "run.json")
    assert remembered.settings["target.model"] == "example/target"

    write_run_file(tmp_path / "run.json", remembered)
    assert (tmp_path / "run.json").read_text() == (STOPPED_RUN / "run.json").read_text()


def test_a_released_plan_is_migrated_and_keeps_its_keys(tmp_path):
    run = shutil.copytree(STOPPED_RUN, tmp_path / "run")
    plan_file = run / ".corpus.partial" / "plan.json"
    released = json.loads(plan_file.read_text())

    partial = PartialCorpus(run / "corpus")
    plan = partial.read_plan()
    assert plan.taps == [-1, 1, 2, 3]
    assert plan.recipe[inputs.ANSWERED_BY] == "specalign"

    partial.write_plan(plan)
    assert json.loads(plan_file.read_text()).keys() == released.keys()
    assert partial.read_plan() == plan
