"""Pushing a model's folder to the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2
from huggingface_hub import HfApi

from upweight.data import trained_prompts
from upweight.errors import UserError

_MODEL_FILES = [
    *("adapter_config.json", "adapter_model.*", "config.json", "upweight.json"),
    *("model*.safetensors*", "pytorch_model*.bin*", "chat_template.jinja"),
]
"""An earlier push's would be loaded with the new model, as an adapter is over merged weights."""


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
        with self._explained():
            self._api.upload_folder(
                repo_id=self.url.repo_id,
                folder_path=folder,
                commit_message="Upload a model trained with upweight",
                ignore_patterns=[trained_prompts.FILE],  # It would confirm a guessed prompt.
                delete_patterns=_MODEL_FILES,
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
