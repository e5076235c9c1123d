"""How to reach a server. The defaults are in conf/generate/ and conf/eval/."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from specalign.decoding.shapes import DraftShape
from specalign.utils.errors import UserError, require, require_positive

KEY_VARIABLE = "SPECALIGN_API_KEY"


@dataclass
class ServerSettings:
    url: str | None
    model: str | None
    concurrency: int
    retries: int
    backoff_seconds: float
    timeout_seconds: float
    max_failed_rows: int
    allow_text: bool

    def check(self, section: str) -> None:
        require_positive(section, self, "concurrency", "timeout_seconds")
        for key in ("retries", "backoff_seconds", "max_failed_rows"):
            require(getattr(self, key) >= 0, f"{section}.{key} must be 0 or more.")
        _check_url(f"{section}.url", self.url)


@dataclass
class EngineSettings:
    url: str | None
    plain_url: str | None
    model: str | None
    draft_shape: str | None
    timeout_seconds: float

    def check(self, section: str) -> None:
        require_positive(section, self, "timeout_seconds")
        for key in ("url", "plain_url"):
            _check_url(f"{section}.{key}", getattr(self, key))
        require(self.url or not (self.plain_url or self.model or self.draft_shape), f"{section} lacks its url.")
        if self.draft_shape:
            is_fixed = DraftShape.parse(self.draft_shape).is_fixed
            require(is_fixed, f"{section}.draft_shape must be a fixed chain or tree, not {self.draft_shape}.")


def _check_url(key: str, url: str | None) -> None:
    if url is None:
        return
    # The address is never repeated here, since it may hold a key.
    malformed = f"{key} must look like http://HOST:PORT/v1."
    try:
        parts = urlsplit(url)
        require(parts.scheme in ("http", "https") and parts.hostname and parts.port != 0, malformed)
    except ValueError:
        raise UserError(malformed) from None
    require(
        "@" not in parts.netloc and not parts.query and not parts.fragment,
        f"{key} holds a password or a query, and settings are logged. Put a key in {KEY_VARIABLE}.",
    )
