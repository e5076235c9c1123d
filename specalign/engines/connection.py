"""Requests to a user's server, with errors that name the cause and never the key."""

import html
import json
import logging
import os
from typing import Any
from urllib.parse import quote

import urllib3

from specalign.engines.settings import KEY_VARIABLE
from specalign.utils.errors import UserError, require

log = logging.getLogger(__name__)

_TRANSIENT = (408, 409, 425, 429, 500, 502, 503, 504)
_MAY_BE_THE_ROW = (400, 413, 422, 500)


class RequestRefused(UserError):
    """The server is up, and will not answer this prompt: it may be too long, or its answer not valid text."""


class _Retry(urllib3.Retry):
    def sleep(self, response: Any = None) -> None:
        if self.get_backoff_time() >= 4:
            cause = f"replied {response.status}" if response else "did not answer"
            log.warning("The server %s. Trying again in about %.0f s.", cause, self.get_backoff_time())
        super().sleep(response)


class Connection:
    def __init__(self, url: str, timeout: float, retries: int = 0, backoff: float = 0, concurrency: int = 1) -> None:
        self.url, self._tries = url.rstrip("/").removesuffix("/v1"), retries + 1
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        require(self._key.isascii() and self._key.isprintable(), f"{KEY_VARIABLE} holds characters that no key has.")
        retry = _Retry(
            total=retries,
            allowed_methods=None,
            status_forcelist=_TRANSIENT,
            backoff_factor=backoff,
            backoff_jitter=backoff,
            raise_on_status=False,
        )
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        self._pool = urllib3.PoolManager(headers=headers, maxsize=concurrency, retries=retry, timeout=timeout)

    def models(self) -> list[dict[str, Any]]:
        reply = self.json("v1/models")
        listed = reply.get("data") if isinstance(reply, dict) else None
        return [entry for entry in listed or () if isinstance(entry, dict) and "id" in entry]

    def only_model(self, setting: str) -> str:
        names = [entry["id"] for entry in self.models()]
        require(len(names) == 1, f"{self.url} serves {self.quote(names)}. Name one with {setting}.")
        return names[0]

    def json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        text = self.text(path, body)
        try:
            return json.loads(text)
        except ValueError:
            raise UserError(f"{self.url}/{path} did not reply with JSON: {self.quote(text)}") from None

    def text(self, path: str, body: dict[str, Any] | None = None) -> str:
        """A POST of `body`, or a GET without one."""
        url, method, content = f"{self.url}/{path}", "POST" if body else "GET", json.dumps(body) if body else None
        tries = f" after {self._tries} tries" if self._tries > 1 else ""
        try:
            # A redirect could carry the key elsewhere.
            response = self._pool.request(method, url, body=content, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            cause = self.quote(getattr(error, "reason", error))
            raise UserError(f"{url} did not answer{tries}: {cause}\nThe same command resumes.") from None
        text = response.data.decode(errors="replace")
        require(response.status not in (401, 403), f"{url} refused access ({response.status}). Set {KEY_VARIABLE}.")
        if response.status != 200:
            kind = RequestRefused if response.status in _MAY_BE_THE_ROW else UserError
            raise kind(f"{url} replied {response.status}{tries * (response.status in _TRANSIENT)}: {self.quote(text)}")
        return text

    def quote(self, value: object) -> str:
        """A server may repeat the request's headers in an error."""
        text, key = str(value), self._key
        in_json = json.dumps(key)[1:-1]
        spellings = key, in_json, in_json.replace("/", "\\/"), quote(key, safe=""), html.escape(key)
        for spelling in spellings if key else ():
            text = text.replace(spelling, "[key]")
        return " ".join(text.split())[:300]
