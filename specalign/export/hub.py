"""export.push_to: an export's copy on the Hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi

from specalign.drafters.formats.manifest import MANIFEST
from specalign.drafters.stored import StoredDrafter
from specalign.export.card import CARD
from specalign.utils.errors import UserError, first_line, require

log = logging.getLogger(__name__)

_WEIGHTS = (".safetensors", ".safetensors.index.json", ".gguf")


@contextmanager
def _explaining(repository: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the Hub client raises whatever its HTTP library does
        raise UserError(
            f"Cannot push to {repository}: {first_line(error)}\nCheck the network, and run `hf auth login` with a token "
            "that may write there. Finished work is kept."
        ) from error


def require_pushable(repository: str, is_private: bool, may_overwrite: bool) -> None:
    with _explaining(repository):
        api = HfApi()
        api.whoami()
        if not api.repo_exists(repository):
            return
        require(
            api.model_info(repository).private or not is_private,
            f"{repository} is public. Give export.private=false to push there, or choose another.",
        )
        require(
            may_overwrite or set(api.list_repo_files(repository)) <= {".gitattributes"},
            f"{repository} already holds files. Give overwrite=true to replace them; its history keeps them.",
        )


def push(export: StoredDrafter, card: bytes, repository: str, is_private: bool) -> None:
    """One commit of the export's own files. What a user has put beside them stays here."""
    assert export.export is not None
    files = {name: str(export.folder / name) for name in (*export.export.files, MANIFEST)}
    with _explaining(repository):
        api = HfApi()
        api.create_repo(repository, private=is_private, exist_ok=True)
        # Weights left from another drafter would be read with these.
        stale = [name for name in api.list_repo_files(repository) if name not in files and name.endswith(_WEIGHTS)]
        operations: list[CommitOperation] = [
            CommitOperationAdd(CARD, card),
            *(CommitOperationAdd(name, path) for name, path in files.items()),
            *map(CommitOperationDelete, stale),
        ]
        api.create_commit(repository, operations, commit_message=f"Add {export.name}, step {export.step}")
    log.info("export: pushed %s to %s.", export.name, repository)
