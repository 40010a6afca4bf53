"""Pushing a model's folder to the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from upweight.errors import UserError
from upweight.models.storage.own_files import CRITIC_FOLDER, LOADED_FILES, own_files, published


class HubRepository:
    """A model repository that is known to exist, and to be as private as was asked."""

    def __init__(self, name: str, public: bool) -> None:
        self._api, self._name = HfApi(), name
        with self._explained():
            self.url = self._api.create_repo(name, private=not public, exist_ok=True)
            is_private = self._api.repo_info(self.url.repo_id).private
        self.visibility = "private" if is_private else "public"
        if not (public or is_private):
            raise UserError(
                f"{self.url} exists and is public, so nothing was pushed. Give --public to push "
                "to it, or choose another name."
            )

    def push(self, folder: Path) -> None:
        """Only the model's own files go up. They replace those of an earlier model."""
        with self._explained():
            files = {p.relative_to(folder).as_posix(): published(p) for p in own_files(folder)}
            earlier = set(self._api.list_repo_files(self.url.repo_id)) - files.keys()
            self._api.create_commit(
                self.url.repo_id,
                [
                    *map(CommitOperationDelete, filter(_is_loaded, sorted(earlier))),
                    *(CommitOperationAdd(name, content) for name, content in files.items()),
                ],
                commit_message="Upload a model trained with upweight",
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (httpx2.HTTPError, OSError, ValueError, RuntimeError) as error:
            remedy = "Check the name and the connection, and try again."
            if getattr(getattr(error, "response", None), "status_code", 0) in (401, 403):
                remedy = "Give `hf auth login` or HF_TOKEN a token that may write there."
            raise UserError(f"Cannot push to {self._name}: {error}\n{remedy}") from error


def _is_loaded(name: str) -> bool:
    """Whether a leftover file would be loaded with the new model, as an old adapter would."""
    name = name.removeprefix(f"{CRITIC_FOLDER}/")
    return not name.endswith(".py") and any(fnmatchcase(name, one) for one in LOADED_FILES)
