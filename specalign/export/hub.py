"""Pushes an export to the Hugging Face Hub, for `export.push_to`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi

from specalign.drafters.formats.manifest import MANIFEST
from specalign.drafters.stored import StoredDrafter
from specalign.export.card import CARD
from specalign.utils.errors import UserError, first_line, require

log = logging.getLogger(__name__)

_WEIGHT_SUFFIXES = (".safetensors", ".safetensors.index.json", ".gguf")
_FILES_OF_NEW_REPOSITORY = {".gitattributes"}


def require_pushable(repository: str, is_private: bool, may_overwrite: bool) -> None:
    """Checks, before any work, that the user is logged in, and that a push would publish or replace nothing unasked."""
    with _as_user_error(repository):
        api = HfApi()
        api.whoami()
        if not api.repo_exists(repository):
            return

        require(
            api.model_info(repository).private or not is_private,
            f"{repository} is public. Give export.private=false to push there, or choose another.",
        )
        require(
            may_overwrite or set(api.list_repo_files(repository)) <= _FILES_OF_NEW_REPOSITORY,
            f"{repository} already holds files. Give overwrite=true to replace them; its history keeps them.",
        )


def push(export: StoredDrafter, card: bytes, repository: str, is_private: bool) -> None:
    """Uploads, in one commit, the card and the files that specalign wrote. A user's files beside them are not sent."""
    assert export.export is not None
    file_names = [*export.export.files, MANIFEST]

    with _as_user_error(repository):
        api = HfApi()
        api.create_repo(repository, private=is_private, exist_ok=True)

        operations: list[CommitOperation] = [CommitOperationAdd(CARD, card)]
        for name in file_names:
            operations.append(CommitOperationAdd(name, str(export.folder / name)))
        # Weights that are left from another drafter would be loaded together with these.
        for name in api.list_repo_files(repository):
            if name not in file_names and name.endswith(_WEIGHT_SUFFIXES):
                operations.append(CommitOperationDelete(name))

        api.create_commit(repository, operations, commit_message=f"Add {export.name}, step {export.step}")
    log.info("export: pushed %s to %s.", export.name, repository)


@contextmanager
def _as_user_error(repository: str) -> Iterator[None]:
    """Turns any failure of the Hub client into a `UserError` with a remedy."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the Hub client raises whatever its HTTP library does
        raise UserError(
            f"Cannot push to {repository}: {first_line(error)}\nCheck the network, and run `hf auth login` with a "
            "token that may write there. Finished work is kept."
        ) from error
