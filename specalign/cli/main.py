"""The entry point."""

import logging
import os
import sys
import time
import traceback

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from tqdm import tqdm

from specalign.cli.compose import build_config, config_error, register_schema
from specalign.config.schema import Config
from specalign.distributed.slurm import requeue
from specalign.training.tracking import end_wandb_helper
from specalign.utils.errors import UserError, first_line, is_out_of_memory
from specalign.utils.files import bundled
from specalign.utils.signals import TIME_LIMIT, Stopped, stop_at_once, stop_when_ready
from specalign.utils.startup import import_and_freeze


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


class JobFailed(Exception):
    """Carries a job's message, and its process id, back through Hydra's launcher."""


def _job(_: DictConfig) -> None:
    """One job of a run or a sweep."""
    try:
        # Hydra's own config lacks what the run folder remembers, so it is built again.
        _run(*build_config(list(HydraConfig.get().overrides.task)))
    except Exception as error:
        _fail(_explain(error))


def _explain(error: Exception) -> str:
    if isinstance(error, UserError):
        return f"error: {error}"
    if is_out_of_memory(error):
        return (
            f"error: Out of memory: {first_line(error)[:160]}\nFinished work is kept. The same command with stage=plan "
            "names settings that fit, such as a lower generate.batch_size, train.batch_size or eval.max_loaded."
        )
    if isinstance(error, OSError):
        return f"error: {error}\nCheck the path, its permissions and the free space. Finished work is kept."
    return traceback.format_exc().rstrip()


def _fail(message: str) -> None:
    """Hydra's submitit launcher would log nothing, exit with 0, and report only rank 0's result."""
    print(message, file=sys.stderr)
    if HydraConfig.get().mode == RunMode.RUN:
        sys.exit(1)  # outside a sweep, Hydra would only add a line of its own
    if os.environ.get("RANK", "0") == "0":
        raise JobFailed(message, os.getpid()) from None
    if "SUBMITIT_EXECUTOR" in os.environ:
        time.sleep(10)  # this exit ends every task, and rank 0 may have the same message to hand in
    sys.exit(1)


def _run(config: Config, preset: str | None) -> None:
    logger = logging.getLogger("specalign")
    logger.handlers, logger.propagate = [_AboveProgressBars()], False
    # An import that a signal cuts short can leave a library's threads waiting, so that signal is acted on afterwards.
    try:
        with stop_when_ready():
            import_and_freeze("specalign.stages.pipeline")
            import transformers

            from specalign.distributed.process_group import ProcessGroup
            from specalign.stages.pipeline import run_pipeline

        with stop_at_once():
            transformers.logging.disable_progress_bar()
            process_group = ProcessGroup.join()
            logger.setLevel(logging.INFO if process_group.is_main else logging.ERROR)
            run_pipeline(config, preset, process_group)
            process_group.finish()
    except Stopped as stop:
        print(f"\nStopped by {stop.signal.name}. Finished work is kept, and the same command resumes.", file=sys.stderr)
        # SLURM is about to kill the helper, and wandb's exit hook would then print a traceback.
        end_wandb_helper()
        if stop.signal in TIME_LIMIT:
            print(requeue(config.max_requeues), file=sys.stderr)
        sys.exit(128 + stop.signal)


def main() -> None:
    # Hydra then leaves exceptions to the handlers below.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    # DeepSpeed's launcher adds this argument, and sets LOCAL_RANK too.
    sys.argv[:] = [argument for argument in sys.argv if not argument.startswith("--local_rank=")]
    register_schema()
    try:
        hydra.main(str(bundled("conf")), "config", version_base="1.3")(_job)()
    except HydraException as error:
        sys.exit(f"error: {config_error(error)}")
    except JobFailed as error:
        message, process = error.args
        sys.exit(1 if process == os.getpid() else message)
    except KeyboardInterrupt:
        sys.exit(130)
