"""Runs one command: checks everything first, then runs the stages that it needs, and ends with what to do next."""

import logging
import time
from contextlib import ExitStack

from specalign.config.command import Command
from specalign.config.remembered import remember
from specalign.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from specalign.stages.budget import Budget
from specalign.stages.building import build
from specalign.stages.closing import FinishedCommand, print_closing_lines
from specalign.stages.download import download
from specalign.stages.importing import import_drafter
from specalign.stages.plan import make_plan
from specalign.utils.durations import format_duration
from specalign.workspace.run import Run

log = logging.getLogger(__name__)


def run_pipeline(command: Command, process_group: ProcessGroup = SINGLE_PROCESS) -> None:
    """Runs the command on every rank."""
    config = command.config
    run = Run(config, process_group)
    drafter_names = []

    with ExitStack() as servers:
        servers.callback(run.stop_vllm)
        match config.stage:
            case "download":
                process_group.on_main(lambda: download(run))
            case "plan":
                make_plan(run)
            case "import":
                drafter_names = [import_drafter(run)]
                remember(config, command.preset)
            case _ if config.budget:
                drafter_names = Budget(run, command).spend()
            case _:
                drafter_names = build(run, command.preset)

    if run.stopwatch.seconds:
        stages = ", ".join(f"{stage} {seconds:,.1f} s" for stage, seconds in run.stopwatch.seconds.items())
        log.info("The command took %s: %s.", format_duration(time.time() - command.started), stages)
    if process_group.is_main:
        print_closing_lines(FinishedCommand(run, drafter_names, command.overrides))
