"""Logging to wandb. It never prompts, and its failures never stop a stage."""

import functools
import logging
import netrc
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from specalign.training.backlog import Backlog
from specalign.utils.errors import first_line
from specalign.utils.files import digest
from specalign.utils.nested import flatten
from specalign.utils.signals import Stopped

log = logging.getLogger(__name__)


@functools.cache
def _say_offline(run_dir: Path) -> None:
    """Once, and not for each stage."""
    log.info("wandb has no key, so it logs offline to %s.", run_dir / "wandb")


class Tracker:
    """One wandb run for one stage; with `enabled` off it does nothing.

    Until the stage finishes, a later command that does the same `work` continues that run.
    """

    def __init__(self, enabled: bool, run_dir: Path, name: str, config: dict[str, Any], work: object = None) -> None:
        self._run: Any = None
        self._backlog: Backlog | None = None
        self._next_step = 0
        if not enabled:
            return
        mode: Any = os.environ.get("WANDB_MODE", "online")
        if mode == "online" and not _has_key():
            mode = "offline"
            _say_offline(run_dir)
        if mode != "online":
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        with self._guarded():
            import wandb

            self._backlog = None if work is None else Backlog(run_dir / "wandb" / "unfinished", name, digest(work))
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "specalign"),
                id=self._backlog.run_id if self._backlog else None,
                resume="allow" if work is not None and mode == "online" else None,
                group=f"{run_dir.resolve().name}-{digest(str(run_dir.resolve()))[:6]}",
                name=name,
                dir=run_dir,
                mode=mode,
                config=config,
                settings=wandb.Settings(silent=mode != "online", console="off"),
            )
            if self._backlog:
                self._next_step = max(self._run.step, self._backlog.first_unconfirmed)
                for step, scalars in self._backlog.unconfirmed():
                    self._send(scalars, step)

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._run:
            with self._guarded():
                if error_type is Stopped:
                    self._run.mark_preempting()
                self._run.finish(exit_code=int(error_type is not None))
                if self._backlog and error_type:
                    self._backlog.confirm(self._next_step)
                elif self._backlog:
                    self._backlog.remove()

    def log(self, metrics: dict[str, Any], step: int | None = None) -> None:
        scalars: dict[str, Any] = {}
        for key, value in flatten(metrics, "/").items():
            scalars |= {f"{key}/{k}": v for k, v in enumerate(value, 1)} if isinstance(value, list) else {key: value}
        if self._backlog and step is not None:
            self._backlog.add(step, scalars)
        self._send(scalars, step)

    def _send(self, scalars: dict[str, Any], step: int | None) -> None:
        # Steps that a kill made the stage repeat are on the chart already.
        if self._run and (step is None or step >= self._next_step):
            with self._guarded():
                self._run.log(scalars, step=step, commit=True)
                self._next_step = self._next_step if step is None else step + 1

    def log_table(self, name: str, columns: Sequence[str], records: Sequence[dict[str, Any]]) -> None:
        if self._run:
            with self._guarded():
                import wandb

                data = [[record[column] for column in columns] for record in records]
                self._run.log({name: wandb.Table(columns=list(columns), data=data)})

    def log_folder(self, name: str, folder: Path) -> None:
        if self._run:
            with self._guarded():
                self._run.log_artifact(str(folder), name=re.sub(r"[^A-Za-z0-9_.-]", "-", name), type="model")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("wandb failed, and this stage goes on without it: %s", first_line(error))
            self._run = None
            # The next stage then starts a new helper process, and a dead one is not waited for at exit.
            end_wandb_helper()


def end_wandb_helper() -> None:
    """Ends wandb's helper process, if there is one. A run that is still open counts as failed."""
    # wandb passes on a helper's failure by exiting.
    with suppress(Exception, SystemExit):
        sys.modules["wandb"].teardown(exit_code=1)


def _has_key() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
