"""Finding and reading a model's files, from the name that a user gave."""

import json
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import transformers
from peft import PeftConfig, load_peft_weights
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
    GenerationConfig,
)
from transformers.modeling_utils import load_state_dict
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from upweight.errors import UserError
from upweight.models.storage.signature import base_as_trained
from upweight.models.storage.text_only import TextOnlyProcessor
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
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
_NO_KERNELS = {"attn_implementation": None, "experts_implementation": None}
"""In config.json these may name a kernel, which transformers would download and run."""
_PLAIN_ADAPTERS = {
    *("LORA", "ADALORA", "LOHA", "LOKR", "IA3", "OFT", "BOFT", "HRA", "MISS", "ROAD", "VERA"),
    *("VBLORA", "RANDLORA", "FOURIERFT", "LN_TUNING", "TRAINABLE_TOKENS"),
}
"""Adapter types that are only weights. Others, such as X-LoRA, load further models."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    """Where a model's files are, with all that can be read of them without loading weights."""

    base: str
    adapter: str | None
    config: Any
    tokenizer: Any
    is_classifier: bool
    auto_class: Any
    """The class that loads it for generation."""
    processor: Any = None
    """The processor of a vision-language model. It holds the tokenizer."""

    @classmethod
    def find(cls, settings: ModelSettings, trained: Collection[str] = ()) -> "ModelSource":
        """`trained` names the weights of a checkpoint that the model's layers must match."""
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
                base, config = name, load_config(name, **trust)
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
        whole = _is_multimodal(config) and not _is_text_part(config, adapter, trained)
        processor = _processor([name, base], config, tokenizer, settings) if whole else None
        text_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        kind = AutoModelForImageTextToText if whole else text_class
        return cls(base, adapter, config, tokenizer, is_classifier, kind, processor)

    @property
    def generation_config(self) -> GenerationConfig:
        """An adapter's own, if it was saved with one."""
        for name in filter(None, (self.adapter, self.base)):
            with explained(f"the generation settings of {name}"):
                if find_file(name, GENERATION_CONFIG_NAME):
                    return GenerationConfig.from_pretrained(name)
        return GenerationConfig.from_model_config(self.config)

    @property
    def peft_task(self) -> str:
        return "SEQ_2_SEQ_LM" if self.config.is_encoder_decoder else "CAUSAL_LM"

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


def eos_ids(config: Any) -> list[int]:
    declared = getattr(config, "eos_token_id", None)
    return [declared] if isinstance(declared, int) else declared or []


def read_json(source: str, filename: str) -> Any:
    """One of a model's JSON files, or None if it has no such file."""
    path = cached_file(
        source,
        filename,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=filename == "config.json",
    )
    return path and json.loads(Path(path).read_text(encoding="utf-8"))


def require_plain_adapter(name: str, trust_remote_code: bool = False) -> None:
    """Refuse an adapter whose configuration would make PEFT import or download something."""
    config = read_json(name, "adapter_config.json")
    if not config or trust_remote_code:
        return
    if config.get("megatron_config"):
        problem = "its megatron_config would import a Python module"
    elif str(config.get("peft_type")) not in _PLAIN_ADAPTERS:
        problem = f"one of the kind {config.get('peft_type')!r} may load more than its own weights"
    else:
        return
    raise UserError(
        f"The adapter {name} is not loaded: {problem}. If you trust it, merge it with "
        "`upweight export --merge --trust-remote-code`, and use the result."
    )


def load_config(name: str, trust_remote_code: bool = False) -> Any:
    return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, **_NO_KERNELS)


def load_tokenizer(name: str, trust_remote_code: bool = False, **options: Any) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, **options)
    # Without files, transformers builds one of only the special tokens and, for T5, a space.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise OSError("it has no tokenizer files")
    return tokenizer


def load_checkpoint(
    kind: Any, name: str, trust_remote_code: bool = False, **options: Any
) -> tuple[Any, list[str]]:
    """The model, and the weights that are random in it: absent, or stored in another shape."""
    require_plain_adapter(name, trust_remote_code)  # transformers loads any that it finds there.
    options = _NO_KERNELS | options | {"trust_remote_code": trust_remote_code}
    # transformers would swap in hub kernels for inference, since our models stay in eval mode.
    options |= {"use_kernels": False, "ignore_mismatched_sizes": True}
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # The caller knows which weights may be missing.
    try:
        model, report = kind.from_pretrained(name, output_loading_info=True, **options)
    finally:
        transformers.logging.set_verbosity(verbosity)
    return model, sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})


def _base_of(peft: Any, settings: ModelSettings) -> tuple[str, Any]:
    """The name and the configuration of the model under an adapter."""
    if peft.is_prompt_learning:
        raise UserError(f"{settings.model} tunes a prompt. Give an adapter such as LoRA.")
    adapter = model_folder(settings.model)
    require_plain_adapter(adapter, settings.trust_remote_code)
    remedy = "Name it with --base-model."
    if not (name := settings.base_model or peft.base_model_name_or_path):
        raise UserError(f"The adapter {settings.model} does not say what it adapts. {remedy}")
    base = model_folder(name) if settings.base_model else base_as_trained(adapter, name)
    with explained(f"{name!r}, the model under the adapter", remedy):
        return base, load_config(base, settings.trust_remote_code)


def find_file(name: str, file: str) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def weight_files(model: str) -> dict[str, str]:
    """The name of each weight's file, from the checkpoint that transformers would load."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if file := find_file(model, name):
            return dict.fromkeys(load_state_dict(file, map_location="meta"), name)
        if index := read_json(model, f"{name}.index.json"):
            return index["weight_map"]
    return {}


def _is_multimodal(config: Any) -> bool:
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder


def _is_text_part(config: Any, adapter: str | None, trained: Collection[str]) -> bool:
    """Whether the stored or the `trained` weights belong to a multimodal model's text class."""
    text_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if text_class is None or text_class.config_class is type(config):
        return False
    if text_class.__name__ in (config.architectures or ()):
        return True
    with explained(f"the adapter {adapter!r}"):
        names = load_peft_weights(adapter, device="cpu") if adapter else trained
    return any(name.removeprefix("base_model.model.").startswith("model.layers.") for name in names)


def _processor(places: list[str], config: Any, tokenizer: Any, settings: ModelSettings) -> Any:
    """None if the model has no processor that could serve it, and so reads only text."""
    files: list[str] = []
    remedy = "Give a model with its processor's files, and install any package named here."
    try:
        with explained(f"the image processor of {settings.model!r}", remedy):
            for place in places:
                if files := list(filter(None, (find_file(place, f) for f in _PROCESSOR_FILES))):
                    break
            else:
                raise ValueError(f"there is no {_PROCESSOR_FILES[0]}")
            processor = AutoProcessor.from_pretrained(
                place, trust_remote_code=settings.trust_remote_code
            )
            marks = getattr(processor, "image_token", None), getattr(config, "image_token_id", None)
            if None in marks or str(marks[0]) not in tokenizer.get_vocab():
                raise ValueError("it has no token that the tokenizer knows for an image's place")
    except UserError as error:
        if "torchvision" not in str(error.__cause__).lower():
            log.info("%s It is used for text only.", error)
            return None
        problem = f"Images need torchvision with {settings.model}: pip install 'upweight[vision]'"
        processor = TextOnlyProcessor(place, files, tokenizer, problem)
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
