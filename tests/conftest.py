import gc
import logging
import os
from collections import Counter
from functools import partial

import pytest
import torch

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


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """As the command line does: each of a run's collections would otherwise walk all that has been imported."""
    gc.collect()
    freeze_gc()


@pytest.fixture(autouse=True)
def _show_info(caplog):
    caplog.set_level(logging.INFO, "specalign")


@pytest.fixture(autouse=True)
def _own_wandb_helper():
    """wandb leaves its helper's address here, and the commands that a later test starts would share that helper."""
    os.environ.pop("WANDB_SERVICE", None)


@pytest.fixture(autouse=True, scope="session")
def check_in_new_process():
    """The real one. Commands in this process get the same check without the seconds that a new process takes."""
    real, check.check_in_new_process = check.check_in_new_process, check.check
    return real


@pytest.fixture(autouse=True, scope="session")
def _own_costs(tmp_path_factory):
    os.environ["SPECALIGN_COSTS"] = str(tmp_path_factory.mktemp("costs"))


@pytest.fixture
def recorded(monkeypatch):
    """Compiled layers are captured and replayed as on a GPU, but not compiled, which a recording would not see into."""
    counts = Counter()
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr("specalign.target.compiled_layers.choose_capture", lambda _: partial(recorder.capture, counts))
    monkeypatch.setattr("specalign.target.static_cache.MIN_WIDTH", 32)
    return counts


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return tiny.Zoo(tmp_path_factory.mktemp("zoo"))
