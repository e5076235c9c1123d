"""Shows specalign's log on stderr."""

import logging
import os
import sys

from tqdm import tqdm


class ProgressBarSafeHandler(logging.Handler):
    """Writes log records to stderr, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def show_log() -> None:
    """Takes over the log of this process. The ranks other than the first show only errors."""
    logger = logging.getLogger("specalign")
    logger.handlers = [ProgressBarSafeHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
