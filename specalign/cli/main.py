"""Runs a command under Hydra, and turns its errors and signals into messages and exit codes."""

import logging
import os
import sys
import time
from dataclasses import replace
from typing import NoReturn, cast

import hydra
import psutil
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from yaml import YAMLError

from specalign.cli.arguments import for_hydra
from specalign.cli.compose import HYDRA_VERSION, compose_command, register_schema
from specalign.cli.errors import config_error, explain
from specalign.cli.own_files import OwnFiles
from specalign.cli.sweeps import is_sweep, naming_override, swept_keys
from specalign.cli.terminal import show_log
from specalign.config.command import Command
from specalign.distributed.slurm import requeue
from specalign.training.tracking import end_wandb_helper
from specalign.utils.errors import UserError
from specalign.utils.paths import bundled
from specalign.utils.signals import TIME_LIMIT, Stopped, stop_at_once, stop_when_ready
from specalign.utils.startup import import_and_freeze

_SIGNAL_EXIT_BASE = 128  # by the shell's convention, a process that signal N ended exits with 128 + N
_INTERRUPTED_EXIT_CODE = 130  # Ctrl-C
_WAIT_FOR_RANK_0_SECONDS = 10


class JobFailed(Exception):
    """Carries a job's message and its process id, as its two `args`, back through Hydra's launcher."""


def main() -> None:
    """Runs the command in `sys.argv`, which is one job or, with -m, a sweep of jobs."""
    # Hydra then leaves exceptions to the handlers below.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    # DeepSpeed's launcher adds this argument, and sets LOCAL_RANK too.
    sys.argv[:] = [argument for argument in sys.argv if not argument.startswith("--local_rank=")]
    show_log()
    try:
        own_files, arguments = OwnFiles.from_arguments(sys.argv[1:])
        sweeps = is_sweep(arguments, own_files)
        arguments = for_hydra(arguments, sweeps)
        if sweeps:
            arguments = _with_override(
                arguments, naming_override(swept_keys(arguments, own_files), arguments, own_files)
            )
        register_schema()
        config_name = own_files.register()
    except UserError as error:
        sys.exit(f"error: {error}")
    sys.argv[1:] = [*(["--config-dir", str(own_files.folder)] if own_files.folder else []), *arguments]

    def job(_: DictConfig) -> None:
        _job(own_files, started=time.time() if sweeps else psutil.Process().create_time())

    with_hydra = hydra.main(config_path=str(bundled("conf")), config_name=config_name, version_base=HYDRA_VERSION)
    try:
        with_hydra(job)()
    except (HydraException, YAMLError) as error:
        sys.exit(f"error: {config_error(error)}")
    except JobFailed as error:
        message, process_id = error.args
        is_printed_already = process_id == os.getpid()
        sys.exit(1 if is_printed_already else message)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_EXIT_CODE)


def _with_override(arguments: list[str], added: list[str]) -> list[str]:
    """Puts `added` before the first override, since Hydra wants all of them in a row."""
    first = next((index for index, word in enumerate(arguments) if "=" in word and word[0] != "-"), len(arguments))
    return [*arguments[:first], *added, *arguments[first:]]


def _job(own_files: OwnFiles, started: float) -> None:
    """Runs one job. Hydra's config lacks what the run folder remembers, so the config is built again."""
    show_log()  # a launcher may have started a new process
    try:
        # Reading them one by one would resolve any ${...}, and undo its escape.
        overrides = cast(list[str], OmegaConf.to_container(HydraConfig.get().overrides.task))
        _run(replace(compose_command(overrides, own_files), started=started))
    except Exception as error:
        _fail(explain(error))


def _run(command: Command) -> None:
    """Imports torch and the pipeline, joins the other ranks, and runs the stage."""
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
            logging.getLogger("specalign").setLevel(logging.INFO if process_group.is_main else logging.ERROR)
            run_pipeline(command, process_group)
            process_group.finish()
    except Stopped as stop:
        _exit_after_signal(stop, command.config.max_requeues)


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
