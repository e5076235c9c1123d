"""Sets up the environment of every test, and defines the fixtures that several test folders use."""

import gc
import logging
import os
from collections import Counter
from functools import partial

import pytest
import torch

# These variables must be set before specalign is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["WANDB_MODE"] = "offline"
if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers whose threads share cores spend most of their time waiting for each other.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

import recorder
import tiny

from specalign.export import check
from specalign.utils.startup import freeze_gc

pytest_plugins = ["tiers"]


def pytest_collection_modifyitems(items):
    """Skips the tests marked `gpu` on a machine without one."""
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True, scope="module")
def _freeze_imported_objects():
    """Keeps each garbage collection from walking all the imported modules, as the command line does."""
    gc.collect()
    freeze_gc()


@pytest.fixture(autouse=True)
def _capture_info_logs(caplog):
    caplog.set_level(logging.INFO, logger="specalign")


@pytest.fixture(autouse=True)
def _forget_wandb_service():
    """Removes the address of an earlier test's wandb service, which this test's subprocesses would connect to."""
    os.environ.pop("WANDB_SERVICE", None)


@pytest.fixture(autouse=True, scope="session")
def check_in_new_process():
    """Makes exports run their check in this process, which saves seconds each. Returns the original function."""
    original = check.check_in_new_process
    check.check_in_new_process = check.check
    return original


@pytest.fixture(autouse=True, scope="session")
def _temporary_cost_folder(tmp_path_factory):
    """Keeps the adaptive policy's measured timings out of the user's cache."""
    os.environ["SPECALIGN_COSTS"] = str(tmp_path_factory.mktemp("costs"))


@pytest.fixture
def recorded(monkeypatch):
    """Replaces CUDA graphs with `recorder`, and returns its counts of captures and replays."""
    counts = Counter()
    capture = partial(recorder.capture, counts)

    # The recorder cannot see the operations inside a compiled function.
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr("specalign.target.compiled_layers.choose_capture", lambda device: capture)
    return counts


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """Returns the tiny models and drafters that all tests share."""
    return tiny.Zoo(tmp_path_factory.mktemp("zoo"))
