"""Rules about the package as a whole."""

import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

import specalign
from specalign.cli.compose import build_config
from specalign.utils.nested import flatten

ROOT = Path(__file__).parents[1]


def run_without(modules, code):
    blocker = f"import sys; sys.modules.update(dict.fromkeys({modules}))"
    return subprocess.run([sys.executable, "-c", f"{blocker}\n{code}"], cwd=ROOT, capture_output=True, text=True)


def test_the_decoder_and_the_loop_need_no_hydra_datasets_or_wandb():
    code = (
        "import specalign.api.decoder, specalign.training.loop, specalign.evaluation.comparison\n"
        "sys.path += ['tests', 'tests/support']; import conftest\n"
        "from specalign.drafters.registry import get_method, method_names\n"
        "print(len([get_method(name) for name in method_names()]))"
    )
    result = run_without(["hydra", "omegaconf", "datasets", "wandb", "pyarrow", "gguf"], code)
    assert result.stdout == "4\n", result.stderr


@pytest.mark.slow
def test_only_our_own_processes_hide_their_imports_from_the_collector():
    code = """
import gc, weakref
from specalign.utils.startup import import_and_freeze
before = gc.get_freeze_count()
import specalign.api.decoder
assert gc.get_freeze_count() <= before
import_and_freeze("specalign.api.decoder")
class Job: pass
job = Job()
job.cycle, left = job, weakref.ref(job)
import_and_freeze("specalign.api.decoder")
del job
gc.collect()
print(gc.isenabled(), len(gc.get_objects()) < 1000, left())
"""
    result = run_without([], code)
    assert result.stdout == "True True None\n", result.stderr


def test_every_setting_is_documented(tmp_path):
    keys = flatten(asdict(build_config([f"run_dir={tmp_path}"])[0]))
    manual = (ROOT / "docs" / "configuration.md").read_text()
    assert [key for key in keys if f"`{key}`" not in manual] == []


def test_the_manuals_links_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / file if file else page).read_text())
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in ("", *anchors), (page.name, file, anchor)


def test_the_public_names():
    assert [getattr(specalign, name).__name__ for name in specalign.__all__] == [
        "GenerationResult",
        "SpeculativeDecoder",
        "TextStream",
        "UserError",
    ]
