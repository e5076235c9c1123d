"""The settings that say how to reach a running server. Their defaults are in conf/generate/ and conf/eval/."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from specalign.decoding.shapes import DraftShape
from specalign.utils.errors import UserError, require, require_positive

# The environment variable that holds a server's API key.
KEY_VARIABLE = "SPECALIGN_API_KEY"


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
