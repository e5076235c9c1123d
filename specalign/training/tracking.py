"""Logging to wandb. It never prompts, and its failures never stop a stage."""

import logging
import netrc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from specalign.errors import summary

log = logging.getLogger(__name__)


def flatten(values: dict[str, Any], separator: str = ".") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= {f"{key}{separator}{inner}": leaf for inner, leaf in flatten(value, separator).items()}
        else:
            flat[key] = value
    return flat


class Tracker:
    """One wandb run for one stage; with `enabled` off it does nothing."""

    def __init__(self, enabled: bool, run_dir: Path, name: str, config: dict[str, Any]) -> None:
        self._run: Any = None
        if not enabled:
            return
        mode: Any = os.environ.get("WANDB_MODE", "online")
        if mode == "online" and not _has_key():
            mode = "offline"
            log.info("wandb has no key, so it logs offline to %s.", run_dir / "wandb")
        if mode != "online":
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        with self._guarded():
            import wandb

            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "specalign"),
                group=run_dir.resolve().name,
                name=name,
                dir=run_dir,
                mode=mode,
                config=config,
                settings=wandb.Settings(silent=mode != "online", console="off"),
            )

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._run:
            with self._guarded():
                self._run.finish(exit_code=int(error_type is not None))

    def log(self, metrics: dict[str, Any], step: int | None = None) -> None:
        if self._run:
            scalars: dict[str, Any] = {}
            for key, value in flatten(metrics, "/").items():
                scalars |= (
                    {f"{key}/{k}": v for k, v in enumerate(value, 1)} if isinstance(value, list) else {key: value}
                )
            with self._guarded():
                self._run.log(scalars, step=step)

    def log_table(self, name: str, columns: Sequence[str], records: Sequence[dict[str, Any]]) -> None:
        if self._run:
            with self._guarded():
                import wandb

                data = [[record[column] for column in columns] for record in records]
                self._run.log({name: wandb.Table(columns=list(columns), data=data)})

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("wandb failed, and this stage goes on without it: %s", summary(error))
            self._run = None


def _has_key() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
