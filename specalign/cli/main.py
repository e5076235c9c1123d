"""Runs a command under Hydra, and turns its errors and signals into messages and exit codes."""

import logging
import os
import sys
import time
from collections.abc import Sequence
from typing import NoReturn, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from tqdm import tqdm

from specalign.cli.arguments import for_hydra
from specalign.cli.compose import HYDRA_VERSION, build_config, register_schema
from specalign.cli.errors import config_error, explain
from specalign.config.schema import Config
from specalign.distributed.slurm import requeue
from specalign.training.tracking import end_wandb_helper
from specalign.utils.paths import bundled
from specalign.utils.signals import TIME_LIMIT, Stopped, stop_at_once, stop_when_ready
from specalign.utils.startup import import_and_freeze

_SIGNAL_EXIT_BASE = 128  # by the shell's convention, a process that signal N ended exits with 128 + N
_INTERRUPTED_EXIT_CODE = 130  # Ctrl-C
_WAIT_FOR_RANK_0_SECONDS = 10


class JobFailed(Exception):
    """Carries a job's message and its process id, as its two `args`, back through Hydra's launcher."""


class _ProgressBarSafeHandler(logging.Handler):
    """Writes log records to stderr, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def main() -> None:
    """Runs the command in `sys.argv`, which is one job or, with -m, a sweep of jobs."""
    # Hydra then leaves exceptions to the handlers below.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    # DeepSpeed's launcher adds this argument, and sets LOCAL_RANK too.
    sys.argv[:] = [argument for argument in sys.argv if not argument.startswith("--local_rank=")]
    sys.argv[1:] = for_hydra(sys.argv[1:], is_sweep=not {"-m", "--multirun"}.isdisjoint(sys.argv))
    register_schema()

    with_hydra = hydra.main(config_path=str(bundled("conf")), config_name="config", version_base=HYDRA_VERSION)
    try:
        with_hydra(_job)()
    except HydraException as error:
        sys.exit(f"error: {config_error(error)}")
    except JobFailed as error:
        message, process_id = error.args
        is_printed_already = process_id == os.getpid()
        sys.exit(1 if is_printed_already else message)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_EXIT_CODE)


def _job(_: DictConfig) -> None:
    """Runs one job. Hydra's config lacks what the run folder remembers, so the config is built again."""
    try:
        # Reading them one by one would resolve any ${...}, and undo its escape.
        overrides = cast(list[str], OmegaConf.to_container(HydraConfig.get().overrides.task))
        config, preset = build_config(overrides)
        _run(config, preset, overrides)
    except Exception as error:
        _fail(explain(error))


def _run(config: Config, preset: str | None, overrides: Sequence[str]) -> None:
    """Imports torch and the pipeline, joins the other ranks, and runs the stage."""
    logger = logging.getLogger("specalign")
    logger.handlers = [_ProgressBarSafeHandler()]
    logger.propagate = False

    try:
        # An import that a signal interrupts can leave a library's threads waiting, so the signal is handled afterwards.
        with stop_when_ready():
            import_and_freeze("specalign.stages.pipeline")
            import transformers

            from specalign.distributed.process_group import ProcessGroup
            from specalign.stages.pipeline import run_pipeline

        with stop_at_once():
            transformers.logging.disable_progress_bar()
            process_group = ProcessGroup.join()
            logger.setLevel(logging.INFO if process_group.is_main else logging.ERROR)
            run_pipeline(config, preset, process_group, overrides)
            process_group.finish()
    except Stopped as stop:
        _exit_after_signal(stop, config.max_requeues)


def _exit_after_signal(stop: Stopped, max_requeues: int) -> NoReturn:
    """Says how to resume, requeues a SLURM job that has reached its time limit, and exits."""
    print(f"\nStopped by {stop.signal.name}. Finished work is kept, and the same command resumes.", file=sys.stderr)
    # SLURM is about to kill wandb's background process, and wandb's exit hook would then print a traceback.
    end_wandb_helper()
    if stop.signal in TIME_LIMIT:
        print(requeue(max_requeues), file=sys.stderr)
    sys.exit(_SIGNAL_EXIT_BASE + stop.signal)


def _fail(message: str) -> NoReturn:
    """Prints the message and ends the job as failed.

    Given the original exception, Hydra's submitit launcher would log nothing, exit with 0, and report only rank 0's
    result.
    """
    print(message, file=sys.stderr)
    if HydraConfig.get().mode == RunMode.RUN:
        sys.exit(1)  # outside a sweep, an exception would only make Hydra add a line
    if os.environ.get("RANK", "0") == "0":
        raise JobFailed(message, os.getpid()) from None

    if "SUBMITIT_EXECUTOR" in os.environ:
        # This rank's exit ends every task, and rank 0 may still have the same error to report.
        time.sleep(_WAIT_FOR_RANK_0_SECONDS)
    sys.exit(1)
