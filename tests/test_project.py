"""Checks the package as a whole: what importing it needs and changes, its documentation, and its public names."""

import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

import specalign
from specalign.cli.compose import compose_command
from specalign.utils.nested import flatten

ROOT = Path(__file__).parents[1]
# Matches a Markdown link within the repository, and captures its file and its anchor. Either may be empty.
LOCAL_LINK = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")


def run_python(code, blocked_modules=()):
    """Runs code in a new process, in which importing a blocked module fails."""
    block_imports = f"import sys; sys.modules.update(dict.fromkeys({blocked_modules}))"
    command = [sys.executable, "-c", f"{block_imports}\n{code}"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_the_decoder_and_the_loop_need_no_hydra_datasets_or_wandb():
    code = """
import sys

import specalign.api.decoder
import specalign.training.loop
import specalign.evaluation.comparison

sys.path += ["tests", "tests/support"]
import conftest
from specalign.drafters.registry import get_method, method_names

methods = [get_method(name) for name in method_names()]
print(len(methods))
"""
    result = run_python(code, blocked_modules=["hydra", "omegaconf", "datasets", "wandb", "pyarrow", "gguf"])
    assert result.stdout == "5\n", result.stderr


@pytest.mark.slow
def test_only_our_own_processes_hide_their_imports_from_the_collector():
    code = """
import gc
import weakref

from specalign.utils.startup import import_and_freeze

# An ordinary import freezes nothing.
num_frozen = gc.get_freeze_count()
import specalign.api.decoder
assert gc.get_freeze_count() <= num_frozen

import_and_freeze("specalign.api.decoder")

class Cycle:
    pass

cycle = Cycle()
cycle.itself = cycle
weak_reference = weakref.ref(cycle)

# A second call, as in a sweep's next job, must not freeze the objects made since the first.
import_and_freeze("specalign.api.decoder")
del cycle
gc.collect()
print(gc.isenabled(), len(gc.get_objects()) < 1000, weak_reference())
"""
    result = run_python(code)
    assert result.stdout == "True True None\n", result.stderr


def test_every_setting_is_documented(tmp_path):
    config = compose_command([f"run_dir={tmp_path}"]).config
    manual = (ROOT / "docs" / "configuration.md").read_text()
    undocumented = [key for key in flatten(asdict(config)) if f"`{key}`" not in manual]
    assert undocumented == []


def heading_anchors(page):
    """Returns the anchor that GitHub gives each heading of a Markdown file."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_manuals_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    for page in pages:
        for file, anchor in LOCAL_LINK.findall(page.read_text()):
            linked_page = page.parent / file if file else page
            anchors = heading_anchors(linked_page)  # raises if the file does not exist
            assert anchor in ("", *anchors), (page.name, file, anchor)


def test_the_public_names():
    assert [getattr(specalign, name).__name__ for name in specalign.__all__] == [
        "GenerationResult",
        "RunResult",
        "SpeculativeDecoder",
        "TextStream",
        "UserError",
        "run",
    ]
