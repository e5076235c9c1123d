"""How to reach a server. The defaults are in conf/generate/."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from specalign.errors import UserError, require, require_positive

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
        if self.url is None:
            return
        # The address is never repeated here, since it may hold a key.
        malformed = f"{section}.url must look like http://HOST:PORT/v1."
        try:
            parts = urlsplit(self.url)
            require(parts.scheme in ("http", "https") and parts.hostname and parts.port != 0, malformed)
        except ValueError:
            raise UserError(malformed) from None
        require(
            "@" not in parts.netloc and not parts.query and not parts.fragment,
            f"{section}.url holds a password or a query, and settings are logged. Put a key in {KEY_VARIABLE}.",
        )
