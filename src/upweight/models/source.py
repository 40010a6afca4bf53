"""Finding a model's files from the name that a user gave."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from peft import PeftConfig
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import cached_file

from upweight.errors import UserError
from upweight.settings.model import ModelSettings
from upweight.settings.stored import model_folder

_ANY_MODEL = "Give a hub id, a transformers folder, a PEFT adapter or a run folder."


@dataclass(frozen=True)
class Source:
    base: str
    adapter: str | None
    config: Any
    tokenizer: Any
    is_classifier: bool

    @classmethod
    def find(cls, settings: ModelSettings) -> "Source":
        """Reads the configuration and the tokenizer, but no weights."""
        name = model_folder(settings.model)
        trust = {"trust_remote_code": settings.trust_remote_code}
        with explained(f"the model {settings.model!r}"):
            _refuse_unusable_folder(name)
            adapter = name if _has_file(name, "adapter_config.json") else None
            if adapter:
                peft = PeftConfig.from_pretrained(adapter)
                base, config = _base_of(peft, settings)
                is_classifier = peft.task_type == "SEQ_CLS"
            elif settings.base_model:
                raise UserError(f"--base-model is for adapters, and {name} is not one.")
            else:
                base, config = name, AutoConfig.from_pretrained(name, **trust)
                is_classifier = "Classification" in str(config.architectures)
        own = name if adapter and _has_file(name, "tokenizer_config.json") else base
        tokenizer_name = model_folder(settings.tokenizer) if settings.tokenizer else own
        with explained(f"the tokenizer {tokenizer_name!r}", "Name one with --tokenizer."):
            tokenizer = AutoTokenizer.from_pretrained(tokenizer_name, **trust)
        # Without its files, transformers builds a tokenizer that knows only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise UserError(f"{tokenizer_name} holds no tokenizer. Name one with --tokenizer.")
        return cls(base, adapter, config, tokenizer, is_classifier)

    @property
    def context(self) -> int | None:
        """The most positions that the model takes, if it has a limit."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)


@contextmanager
def explained(what: str, remedy: str = _ANY_MODEL) -> Iterator[None]:
    """Turn a library's failure to load something into advice."""
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, ImportError, SafetensorError, UnpicklingError) as error:
        reason = str(error).strip().splitlines()[0] if str(error).strip() else repr(error)
        raise UserError(f"Cannot load {what}: {reason}\n{remedy}") from error


def _base_of(peft: Any, settings: ModelSettings) -> tuple[str, Any]:
    """The name and the configuration of the model under an adapter."""
    if peft.is_prompt_learning:
        raise UserError(f"{settings.model} tunes a prompt. Give an adapter such as LoRA.")
    remedy = "Name it with --base-model."
    if not (name := settings.base_model or peft.base_model_name_or_path):
        raise UserError(f"The adapter {settings.model} does not say what it adapts. {remedy}")
    base = model_folder(name)
    with explained(f"{name!r}, the model under the adapter", remedy):
        return base, AutoConfig.from_pretrained(base, trust_remote_code=settings.trust_remote_code)


def _has_file(name: str, file: str) -> bool:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False) is not None


def _refuse_unusable_folder(name: str) -> None:
    folder = Path(name)
    if not folder.exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise UserError(f"There is no model folder {name}. {_ANY_MODEL}")
    if (folder / "config.yaml").exists() and not (folder / "config.json").exists():
        raise UserError(
            f"The run {folder} has no model yet. Finish it: upweight train --resume --out {folder}"
        )
    if stages := sorted(str(model.parent) for model in folder.glob("*/model")):
        raise UserError(f"{folder} holds several runs. Choose one of: {', '.join(stages)}.")
