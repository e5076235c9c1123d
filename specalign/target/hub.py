"""Resolves a model's name to a local folder, and downloads the model from the Hugging Face Hub if necessary."""

import logging
import re
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, snapshot_download

from specalign.utils.errors import UserError, first_line, require

log = logging.getLogger(__name__)

# The files of a transformers model: configs, weights, tokenizer, template and licence. Pickles and code are left out.
_MODEL_FILE_PATTERNS = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken", "LICENSE*", "NOTICE*"]

# Subfolders and Mistral's `consolidated` files hold further copies of the weights, in other formats.
_DUPLICATE_FILE_PATTERNS = ["*/*", "consolidated*"]

# The Hub answers with one of these both for a model that does not exist and for a private one.
_NO_ACCESS_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


def locate(
    name: str, revision: str | None = None, also: Sequence[str] = (), with_weights: bool = True, subfolder: str = ""
) -> Path:
    """Returns `name` itself if it is a folder. Otherwise it downloads that Hub id, and returns the copy's folder.

    `also` has the patterns of further files to download. With `subfolder`, only that subfolder is downloaded, into the
    copy that is already there.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder.resolve()

    require(
        re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not folder.exists(),
        f"{name} is not a folder. Give a model's folder, or a Hub id such as ORG/NAME.",
    )

    if subfolder:
        allowed = [f"{subfolder}/*"]
        ignored = []
    else:
        allowed = [*_MODEL_FILE_PATTERNS, *also]
        ignored = list(_DUPLICATE_FILE_PATTERNS)
    if not with_weights:
        ignored.append("*.safetensors")

    try:
        return _download(name, revision, allow_patterns=allowed, ignore_patterns=ignored)
    except Exception as error:  # the Hub client raises whatever its HTTP library does
        raise UserError(_explain_download_error(name, revision, error)) from error


def hub_revision(folder: Path) -> str | None:
    """Returns the commit of a folder in the Hugging Face cache, or None for any other folder."""
    return folder.name if folder.parent.name == "snapshots" else None


def _download(name: str, revision: str | None, **patterns: Any) -> Path:
    """Downloads a snapshot of the repository, and returns its folder in the Hugging Face cache.

    A mirror may resolve the revision to a commit that it does not hold, and then fail to list that commit's files.
    transformers never notices, because it asks for single files. Here a single file shows which commit is served.
    """
    try:
        return Path(snapshot_download(name, revision=revision, **patterns))
    except Exception as error:
        if not _is_missing_file_list(error):
            raise

    config_path = Path(hf_hub_download(name, "config.json", revision=revision))
    commit = config_path.parent.name
    log.info("The Hub cannot list the commit that it names for %s. Using %s, whose files it serves.", name, commit)
    return Path(snapshot_download(name, revision=commit, **patterns))


def _is_missing_file_list(error: BaseException) -> bool:
    return any(
        response.status_code == HTTPStatus.NOT_FOUND and "/tree/" in str(response.url)
        for response in _http_responses(error)
    )


def _http_responses(error: BaseException) -> list[Any]:
    """Returns the HTTP responses that are attached to the error or to its direct cause."""
    responses = [getattr(cause, "response", None) for cause in (error, error.__cause__)]
    return [response for response in responses if response is not None]


def _explain_download_error(name: str, revision: str | None, error: BaseException) -> str:
    """Returns a message that tells the user why the download failed, and what to do about it."""
    causes = [error, error.__cause__]
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return f"{name} is gated. Ask for access on its page on the Hub, and then run `hf auth login`."

    if any(isinstance(cause, errors.RevisionNotFoundError) for cause in causes):
        return f"{name} has no revision {revision}. Give a branch, a tag or a commit of it, or none."

    if any(response.status_code in _NO_ACCESS_STATUSES for response in _http_responses(error)):
        return (
            f"{name} is not a folder, and the Hub has no such model for you. Check the spelling; if it is private, "
            "run `hf auth login`."
        )

    if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
        reason = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the Hub cannot be reached"
        return (
            f"{name} is not a folder and is not downloaded, and {reason}. Check the network, or run stage=download "
            "where there is one and share its Hugging Face cache."
        )

    return (
        f"{name} is not a folder, and the Hub did not supply it: {first_line(error)}\nCheck the network and the disk."
    )
