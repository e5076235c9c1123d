"""The entry point."""

import logging
import os
import sys

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig
from tqdm import tqdm

from specalign.errors import UserError
from specalign.files import bundled
from specalign.stages.configuration import build_config, config_error, register_schema


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def _job(_: DictConfig) -> None:
    """One job of a run or a sweep."""
    try:
        _run(list(HydraConfig.get().overrides.task))
    except UserError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error}\nCheck the path, its permissions and the free space. Finished work is kept.")


def _run(overrides: list[str]) -> None:
    # Hydra's own config lacks what the run folder remembers, so it is built again.
    config, preset = build_config(overrides)
    logger = logging.getLogger("specalign")
    logger.handlers, logger.propagate = [_AboveProgressBars()], False
    logger.setLevel(logging.INFO)

    import transformers

    from specalign.stages.pipeline import run_pipeline

    transformers.logging.disable_progress_bar()
    run_pipeline(config, preset)


def main() -> None:
    # Hydra then leaves exceptions to the handlers below.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    register_schema()
    try:
        hydra.main(str(bundled("conf")), "config", version_base="1.3")(_job)()
    except HydraException as error:
        sys.exit(f"error: {config_error(error)}")
    except KeyboardInterrupt:
        print("\nInterrupted. Finished stages are kept, and the same command reuses them.", file=sys.stderr)
        sys.exit(130)
