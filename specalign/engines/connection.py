"""Sends HTTP requests to a user's server. Its errors name the cause, and never contain the API key."""

import html
import json
import logging
import os
import time
import urllib.parse
from contextlib import suppress
from typing import Any

import urllib3

from specalign.engines.settings import KEY_VARIABLE
from specalign.utils.errors import UserError, require

log = logging.getLogger(__name__)

# HTTP statuses that are worth a retry.
_TRANSIENT_STATUSES = (408, 409, 425, 429, 500, 502, 503, 504)
# HTTP statuses that one prompt may cause, on a server that would answer others.
_PROMPT_STATUSES = (400, 413, 422, 500)
# HTTP statuses for a missing or wrong API key.
_ACCESS_STATUSES = (401, 403)
# A shorter wait before a retry is not logged.
_MIN_LOGGED_WAIT_SECONDS = 4
# A server that asks for a longer wait is tried again after this.
_MAX_ASKED_WAIT_SECONDS = 60
# An error message quotes at most this many characters of a reply.
_MAX_QUOTE_LENGTH = 300


class RequestRefused(UserError):
    """The server is up, but will not answer this prompt. The prompt may be too long, or its answer not valid text."""


class _LoggingRetry(urllib3.Retry):
    """Limits the wait that a server asks for, and logs a long one, so that the command does not seem to hang."""

    def sleep(self, response: Any = None) -> None:
        asked = self._asked_wait(response)
        seconds = min(asked, _MAX_ASKED_WAIT_SECONDS) if asked > 0 else self.get_backoff_time()
        if seconds >= _MIN_LOGGED_WAIT_SECONDS:
            cause = f"replied {response.status}" if response else "did not answer"
            request = f", and asks for a wait of {asked:.0f} s" if asked > 0 else ""
            log.warning("The server %s%s. Trying again in about %.0f s.", cause, request, seconds)
        time.sleep(seconds)

    def _asked_wait(self, response: Any) -> float:
        """Returns the seconds of `Retry-After`, or 0. urllib3 reads a date, but refuses a fraction."""
        value = response.headers.get("Retry-After", "") if response else ""
        with suppress(ValueError):
            return float(value)
        with suppress(urllib3.exceptions.InvalidHeader):
            return self.parse_retry_after(value)
        return 0


class Connection:
    """Sends requests to one server, and retries transient failures. With no `key`, it sends the environment's."""

    def __init__(
        self,
        url: str,
        timeout_seconds: float,
        retries: int = 0,
        backoff_seconds: float = 0,
        concurrency: int = 1,
        key: str | None = None,
    ) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._num_tries = retries + 1

        self._key = key or os.environ.get(KEY_VARIABLE, "").strip()
        require(self._key.isascii() and self._key.isprintable(), f"{KEY_VARIABLE} holds characters that no key has.")
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"

        retry = _LoggingRetry(
            total=retries,
            allowed_methods=None,  # retries a POST too
            status_forcelist=_TRANSIENT_STATUSES,
            backoff_factor=backoff_seconds,
            backoff_jitter=backoff_seconds,
            raise_on_status=False,
        )
        self._pool = urllib3.PoolManager(headers=headers, maxsize=concurrency, retries=retry, timeout=timeout_seconds)

    def models(self) -> list[dict[str, Any]]:
        """Returns the entries of /v1/models that have an id."""
        reply = self.json("v1/models")
        if not isinstance(reply, dict):
            return []
        entries = reply.get("data") or []
        return [entry for entry in entries if isinstance(entry, dict) and "id" in entry]

    def only_model(self, setting: str) -> str:
        """Returns the id of the server's one model. If it has several, the error tells the user to give `setting`."""
        names = [entry["id"] for entry in self.models()]
        require(len(names) == 1, f"{self.url} serves {self.quote(names)}. Name one with {setting}.")
        return names[0]

    def json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Sends a request as `text` does, and parses the reply as JSON."""
        text = self.text(path, body)
        try:
            return json.loads(text)
        except ValueError:
            raise UserError(f"{self.url}/{path} did not reply with JSON: {self.quote(text)}") from None

    def text(self, path: str, body: dict[str, Any] | None = None) -> str:
        """Sends `body` in a POST, or a GET if there is none, and returns the text of the reply."""
        url = f"{self.url}/{path}"
        method = "POST" if body else "GET"
        content = json.dumps(body) if body else None
        after_tries = f" after {self._num_tries} tries" if self._num_tries > 1 else ""

        try:
            # Following a redirect could send the API key to another host.
            response = self._pool.request(method, url, body=content, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            cause = self.quote(getattr(error, "reason", error))
            raise UserError(f"{url} did not answer{after_tries}: {cause}\nThe same command resumes.") from None

        status = response.status
        text = response.data.decode(errors="replace")
        if status == 200:
            return text

        require(status not in _ACCESS_STATUSES, f"{url} refused access ({status}). Set {KEY_VARIABLE}.")
        retried = after_tries if status in _TRANSIENT_STATUSES else ""
        error_type = RequestRefused if status in _PROMPT_STATUSES else UserError
        raise error_type(f"{url} replied {status}{retried}: {self.quote(text)}")

    def quote(self, value: object) -> str:
        """Shortens something that the server sent to one line for a message, with the API key masked.

        A server may repeat the request's headers in an error.
        """
        text = str(value)
        if self._key:
            for spelling in _escaped_spellings(self._key):
                text = text.replace(spelling, "[key]")
        return " ".join(text.split())[:_MAX_QUOTE_LENGTH]


def _escaped_spellings(key: str) -> list[str]:
    """Returns the key as it is, and as it would be escaped in JSON, in a URL and in HTML."""
    in_json = json.dumps(key)[1:-1]
    in_json_with_escaped_slashes = in_json.replace("/", "\\/")
    return [key, in_json, in_json_with_escaped_slashes, urllib.parse.quote(key, safe=""), html.escape(key)]
