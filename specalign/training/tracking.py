"""Logs a stage to wandb. It never prompts for a key, and a failure of wandb never stops the stage."""

import functools
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from specalign.training.backlog import Backlog
from specalign.utils.digests import digest
from specalign.utils.errors import first_line
from specalign.utils.nested import flatten
from specalign.utils.signals import Stopped

log = logging.getLogger(__name__)

_GROUP_DIGEST_LENGTH = 6  # enough to tell apart run folders that have the same name


class Tracker:
    """Manages the wandb run of one stage. Unless it is `enabled`, it does nothing.

    `work` is a JSON value that identifies what the stage computes. Until the stage finishes, a later command with the
    same `work` continues the same wandb run.
    """

    def __init__(self, enabled: bool, run_dir: Path, name: str, config: dict[str, Any], work: object = None) -> None:
        self._run: Any = None
        self._backlog: Backlog | None = None
        self._next_step = 0  # wandb has every step before this one
        if not enabled:
            return

        with self._disable_on_failure():
            self._start_run(run_dir, name, config, work, _choose_mode(run_dir))
            self._resend_backlog()

    def _start_run(self, run_dir: Path, name: str, config: dict[str, Any], work: object, mode: Any) -> None:
        import wandb

        if work is not None:
            self._backlog = Backlog(run_dir / "wandb" / "unfinished", name, digest(work))

        is_online = mode == "online"
        absolute_dir = run_dir.resolve()
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "specalign"),
            id=self._backlog.run_id if self._backlog else None,
            resume="allow" if self._backlog and is_online else None,
            group=f"{absolute_dir.name}-{digest(str(absolute_dir))[:_GROUP_DIGEST_LENGTH]}",
            name=name,
            dir=run_dir,
            mode=mode,
            config=config,
            reinit="create_new",  # drafters that train together each have a run open
            settings=wandb.Settings(silent=not is_online, console="off"),
        )

    def _resend_backlog(self) -> None:
        """Sends the steps that an interrupted command logged, but that wandb did not receive."""
        if self._backlog:
            self._next_step = max(self._run.step, self._backlog.first_unconfirmed)
            for step, scalars in self._backlog.unconfirmed():
                self._send(scalars, step)

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if not self._run:
            return

        has_finished = error_type is None
        with self._disable_on_failure():
            if error_type is Stopped:
                self._run.mark_preempting()
            self._run.finish(exit_code=0 if has_finished else 1)

            if self._backlog and has_finished:
                self._backlog.remove()
            elif self._backlog:
                self._backlog.confirm(self._next_step)

    def log(self, metrics: dict[str, Any], step: int | None = None) -> None:
        """Logs nested metrics under keys such as `train/loss`. A list gets one key for each item, numbered from 1."""
        scalars: dict[str, Any] = {}
        for key, value in flatten(metrics, "/").items():
            if isinstance(value, list):
                scalars |= {f"{key}/{number}": item for number, item in enumerate(value, 1)}
            else:
                scalars[key] = value

        if self._backlog and step is not None:
            self._backlog.add(step, scalars)
        self._send(scalars, step)

    def _send(self, scalars: dict[str, Any], step: int | None) -> None:
        # A stage that resumes after a kill repeats some steps that are already on the chart.
        is_repeated = step is not None and step < self._next_step
        if not self._run or is_repeated:
            return

        with self._disable_on_failure():
            self._run.log(scalars, step=step, commit=True)
            if step is not None:
                self._next_step = step + 1

    def log_table(self, name: str, columns: Sequence[str], records: Sequence[dict[str, Any]]) -> None:
        """Logs the named columns of `records` as a wandb table."""
        if not self._run:
            return
        with self._disable_on_failure():
            import wandb

            data = [[record[column] for column in columns] for record in records]
            self._run.log({name: wandb.Table(columns=list(columns), data=data)})

    def log_folder(self, name: str, folder: Path) -> None:
        """Uploads a folder as a model artifact."""
        if not self._run:
            return
        with self._disable_on_failure():
            artifact_name = re.sub(r"[^A-Za-z0-9_.-]", "-", name)
            self._run.log_artifact(str(folder), name=artifact_name, type="model")

    @contextmanager
    def _disable_on_failure(self) -> Iterator[None]:
        """Turns any error into a warning, after which this tracker sends nothing more."""
        try:
            yield
        except Exception as error:
            log.warning("wandb failed, and this stage goes on without it: %s", first_line(error))
            self._run = None
            # The next stage then starts a new service process, and the command does not wait for a dead one at exit.
            end_wandb_helper()


def end_wandb_helper() -> None:
    """Ends wandb's service process, if there is one. A wandb run that is still open counts as failed."""
    # wandb reports a failure of that process by raising SystemExit.
    with suppress(Exception, SystemExit):
        sys.modules["wandb"].teardown(exit_code=1)


def _choose_mode(run_dir: Path) -> str:
    """Returns the mode of wandb's own settings, or "offline" where it would prompt for a key.

    Only "online" sends error reports.
    """
    import wandb

    # `wandb.setup` would read these too, but it starts the service process, and keeps them for good.
    config_folder = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    settings = wandb.Settings(silent=True, settings_system=str(config_folder / "settings"))
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))

    mode = settings.mode
    if mode == "online" and not _has_api_key(settings):
        mode = "offline"
        _log_offline_once(run_dir)
    if mode != "online":
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    return mode


@functools.cache
def _log_offline_once(run_dir: Path) -> None:
    log.info("wandb has no key, so it logs offline to %s.", run_dir / "wandb")


def _has_api_key(settings: Any) -> bool:
    from wandb.sdk.lib.wbauth import read_netrc_auth

    return bool(settings.api_key or settings.identity_token_file or read_netrc_auth(host=settings.base_url))
