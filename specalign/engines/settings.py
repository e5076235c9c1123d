"""The settings that say how to start or reach a server. Their defaults are in conf/."""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from specalign.decoding.shapes import DraftShape
from specalign.utils.errors import UserError, require, require_positive

# The environment variable that holds a server's API key.
KEY_VARIABLE = "SPECALIGN_API_KEY"

_RESERVED_VLLM_FLAGS = (
    "--host",
    "--port",
    "--api-key",
    "--served-model-name",
    "--speculative-config",
    "-sc",
    "--kv-transfer-config",
)


@dataclass
class ServerSettings:
    """`generate.server`: the OpenAI-compatible server that writes the target's answers."""

    url: str | None
    model: str | None
    concurrency: int
    retries: int
    backoff_seconds: float
    timeout_seconds: float
    max_failed_rows: int  # how many prompts the server may refuse before the stage fails
    allow_text: bool  # accept answers that come without token ids, and tokenise them again

    def check(self, section: str) -> None:
        """Raises a UserError for an invalid setting. `section` is the prefix of the keys in its message."""
        require_positive(section, self, "concurrency", "timeout_seconds")
        for key in ("retries", "backoff_seconds", "max_failed_rows"):
            require(getattr(self, key) >= 0, f"{section}.{key} must be 0 or more.")
        _check_url(f"{section}.url", self.url)


@dataclass
class EngineSettings:
    """`eval.server`: the running engine in which an export is measured."""

    url: str | None  # the server that runs the drafter
    plain_url: str | None  # the same engine with no drafter, which is the baseline for the speedup
    model: str | None
    draft_shape: str | None  # the shape that the server was started with
    timeout_seconds: float

    def check(self, section: str) -> None:
        """Raises a UserError for an invalid setting. `section` is the prefix of the keys in its message."""
        require_positive(section, self, "timeout_seconds")
        _check_url(f"{section}.url", self.url)
        _check_url(f"{section}.plain_url", self.plain_url)

        if self.plain_url or self.model or self.draft_shape:
            require(self.url, f"{section} lacks its url.")
        if self.draft_shape:
            has_constant_size = DraftShape.parse(self.draft_shape).has_constant_size
            require(has_constant_size, f"{section}.draft_shape must be a fixed chain or tree, not {self.draft_shape}.")


@dataclass
class VllmSettings:
    """`vllm`: the server that runs the target under `target.engine=vllm`."""

    command: str
    args: Any  # further flags for `vllm serve`: a list, or one string to split as a shell would
    url: str | None  # a server that already runs, in place of one that specalign starts
    layer_ids: list[int] | None  # whose hidden states the server at `url` gives, in vLLM's numbering
    concurrency: int
    startup_minutes: float
    timeout_seconds: float
    scratch: str | None  # the folder in which the server hands over hidden states

    @property
    def program(self) -> list[str]:
        path = Path(self.command).expanduser()
        return [str(path)] if path.is_file() else shlex.split(self.command)

    @property
    def flags(self) -> list[str]:
        if isinstance(self.args, str):
            return shlex.split(self.args)
        # Hydra has read a number as a number, and a JSON object as a dict.
        return [word if isinstance(word, str) else json.dumps(word) for word in self.args or ()]

    @property
    def flag_names(self) -> set[str]:
        """The flags without their values. vLLM also takes underscores for dashes, and --flag.key for a JSON key."""
        return {re.split("[=.]", word)[0].replace("_", "-") for word in self.flags if word.startswith("-")}

    def check(self, section: str) -> None:
        """Raises a UserError for an invalid setting. `section` is the prefix of the keys in its message."""
        require_positive(section, self, "concurrency", "startup_minutes", "timeout_seconds")
        _check_url(f"{section}.url", self.url)
        require(self.url or self.layer_ids is None, f"{section}.layer_ids describes the server at {section}.url.")
        require(isinstance(self.args, str | list | None), f"{section}.args must be a list of flags, or one string.")
        try:
            program = self.program
            reserved = sorted(self.flag_names.intersection(_RESERVED_VLLM_FLAGS))
        except ValueError as error:
            raise UserError(f"{section}.command or {section}.args cannot be read: {error}.") from None

        require("--hf-token" not in self.flag_names, f"{section}.args is logged. Put the token in HF_TOKEN.")
        require(program, f"{section}.command is empty.")
        require(not reserved, f"specalign sets {' and '.join(reserved)} itself, so {section}.args must not.")


def _check_url(key: str, url: str | None) -> None:
    """Refuses a URL that is malformed or may hold a secret. The messages never repeat it, for that reason."""
    if url is None:
        return

    malformed = f"{key} must look like http://HOST:PORT/v1."
    try:
        parts = urlsplit(url)
        # Reading `port` raises a ValueError if it is not a number in range.
        require(parts.scheme in ("http", "https") and parts.hostname and parts.port != 0, malformed)
    except ValueError:
        raise UserError(malformed) from None

    require(
        "@" not in parts.netloc and not parts.query and not parts.fragment,
        f"{key} holds a password or a query, and settings are logged. Put a key in {KEY_VARIABLE}.",
    )
