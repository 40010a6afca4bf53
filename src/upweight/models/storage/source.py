"""Finding and reading a model's files, from the name that a user gave."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from peft import PeftConfig
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoProcessor,
    AutoTokenizer,
)
from transformers.utils import cached_file

from upweight.errors import UserError
from upweight.settings.model import ModelSettings
from upweight.settings.stored import model_folder

_ANY_MODEL = "Give a hub id, a transformers folder, a PEFT adapter or a run folder."
LOAD_FAILURES: tuple[type[Exception], ...] = (
    OSError,
    ValueError,
    ImportError,
    SafetensorError,
    UnpicklingError,
)
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    """Where a model's files are, with all that can be read of them without loading weights."""

    base: str
    adapter: str | None
    config: Any
    tokenizer: Any
    is_classifier: bool
    processor: Any = None
    """The processor of a vision-language model. It holds the tokenizer."""

    @classmethod
    def find(cls, settings: ModelSettings) -> "ModelSource":
        name = model_folder(settings.model)
        trust = {"trust_remote_code": settings.trust_remote_code}
        with explained(f"the model {settings.model!r}"):
            _refuse_unusable_folder(name)
            adapter = name if find_file(name, "adapter_config.json") else None
            if adapter:
                peft = PeftConfig.from_pretrained(adapter)
                base, config = _base_of(peft, settings)
                is_classifier = peft.task_type == "SEQ_CLS"
            elif settings.base_model:
                raise UserError(f"--base-model is for adapters, and {name} is not one.")
            else:
                base, config = name, AutoConfig.from_pretrained(name, **trust)
                is_classifier = "Classification" in str(config.architectures)
        own = name if adapter and find_file(name, "tokenizer_config.json") else base
        tokenizer_name = model_folder(settings.tokenizer) if settings.tokenizer else own
        with explained(f"the tokenizer {tokenizer_name!r}", "Name one with --tokenizer."):
            tokenizer = load_tokenizer(tokenizer_name, **trust)
        if settings.image_features and config.model_type != "t5":
            raise UserError(
                f"--image-features is for T5 models, and {settings.model} is {config.model_type}. "
                "Leave it out: a vision-language model reads images by itself."
            )
        processor = _processor([name, base], config, tokenizer, settings)
        return cls(base, adapter, config, tokenizer, is_classifier, processor)

    @property
    def auto_class(self) -> Any:
        """The class that loads it for generation."""
        if self.processor:
            return AutoModelForImageTextToText
        return AutoModelForSeq2SeqLM if self.config.is_encoder_decoder else AutoModelForCausalLM

    @property
    def context(self) -> int | None:
        """The most positions that the model takes, if it has a limit."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)


@contextmanager
def explained(
    what: str, remedy: str = _ANY_MODEL, also: tuple[type[Exception], ...] = ()
) -> Iterator[None]:
    """Turn a library's failure to load something into advice."""
    failures = LOAD_FAILURES + also
    try:
        yield
    except UserError:
        raise
    except failures as error:
        reason = str(error).strip().splitlines()[0] if str(error).strip() else repr(error)
        raise UserError(f"Cannot load {what}: {reason}\n{remedy}") from error


def read_json(source: str, filename: str) -> Any:
    """One of a model's JSON files, or None if it has no such file."""
    path = cached_file(
        source,
        filename,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=filename == "config.json",
    )
    return path and json.loads(Path(path).read_text(encoding="utf-8"))


def load_tokenizer(name: str, **options: Any) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name, **options)
    # Without files, transformers builds one of only the special tokens and, for T5, a space.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise OSError("it has no tokenizer files")
    return tokenizer


def load_checkpoint(kind: Any, name: str, **options: Any) -> tuple[Any, list[str]]:
    """The model, and the weights that are random in it: absent, or stored in another shape."""
    model, report = kind.from_pretrained(
        name, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    return model, sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})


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


def find_file(name: str, file: str) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def _processor(places: list[str], config: Any, tokenizer: Any, settings: ModelSettings) -> Any:
    """None for a text model, or if the processor fails to load and the model can run on text."""
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or config.is_encoder_decoder:
        return None
    remedy = "Give a model with its processor's files, and install any package named here."
    try:
        with explained(f"the image processor of {settings.model!r}", remedy):
            found = (p for p in places if any(find_file(p, file) for file in _PROCESSOR_FILES))
            if (place := next(found, None)) is None:
                raise ValueError(f"there is no {_PROCESSOR_FILES[0]}")
            processor = AutoProcessor.from_pretrained(
                place, trust_remote_code=settings.trust_remote_code
            )
            marks = getattr(processor, "image_token", None), getattr(config, "image_token_id", None)
            if None in marks or str(marks[0]) not in tokenizer.get_vocab():
                raise ValueError("it has no token that the tokenizer knows for an image's place")
    except UserError as error:
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise
        log.info("%s It is used for text only.", error)
        return None
    tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    processor.tokenizer = tokenizer
    return processor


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
