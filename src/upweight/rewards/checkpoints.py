"""Finding and loading a reward model, whatever the layout of its files."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel, load_peft_weights
from peft.tuners.lora import LoraLayer
from transformers import AutoModel, AutoModelForSequenceClassification
from transformers import PreTrainedModel as Model
from transformers import PreTrainedTokenizerBase as Tokenizer

from upweight.errors import UserError
from upweight.models.storage.quantization import avoid_4bit_cpu_kernel
from upweight.models.storage.signature import base_as_trained, require_same_base
from upweight.models.storage.source import (
    explained,
    load_checkpoint,
    load_config,
    load_tokenizer,
    read_json,
    require_plain_adapter,
)
from upweight.rewards import heads
from upweight.settings.stored import model_folder

_REMEDY = "Give a hub id that can be downloaded, or a folder with a model and its tokenizer."


def load_classifier(name: str, dtype: str) -> tuple[Model, Tokenizer]:
    source = model_folder(name)
    with loading(name):
        if adapter := read_json(source, "adapter_config.json"):
            if any(Path(source).glob("model*.safetensors")):
                return _load_adapter_with_base(source, dtype)
            if not (base := adapter.get("base_model_name_or_path")):
                raise ValueError("its adapter_config.json has no base_model_name_or_path")
            return _load_adapter(source, base_as_trained(source, base), dtype)
        config = read_json(source, "config.json")
        if not config:
            raise OSError("no model of that name was found, here or on the hub")
        if config.get("model_type") == "gpt_neox_reward_model":
            neox = transformers.GPTNeoXConfig.from_dict({**config, "model_type": "gpt_neox"})
            model = _load_whole(heads.OpenAssistantReward, source, dtype, config=neox)
        elif config.get("architectures") == ["GPT2ForOC_S_offensive"]:
            model = _load_whole(heads.ToxiChatClassifier, source, dtype)
        elif (head_file := Path(source, heads.COMET_HEAD_FILE)).is_file():
            model = heads.CometCritic(_load_whole(AutoModel, source, dtype), head_file)
        else:
            model = _load_whole(AutoModelForSequenceClassification, source, dtype)
        return model, load_tokenizer(source, config=model.config)


def has_one_logit(name: str) -> bool:
    """Whether the model is scored by the sigmoid of a single logit. No base weights are loaded."""
    source = model_folder(name)
    with loading(name):
        config = read_json(source, "config.json") or {}
        labels = len(config.get("id2label", ())) or config.get("num_labels")
        if read_json(source, "adapter_config.json"):
            labels = _head_width(_adapter_weights(source)) or labels
    is_single = labels == 1 or config.get("model_type") == "gpt_neox_reward_model"
    return is_single and config.get("problem_type") != "regression"


def load_embedder(source: str, dtype: str) -> tuple[Model, Tokenizer]:
    model, missing = load_checkpoint(AutoModel, source, dtype=dtype)
    if getattr(model, "pooler", None) is not None:
        model.pooler = None  # Unused, and random where the checkpoint lacks it.
    if lacking := [key for key in missing if "pooler" not in key]:
        raise ValueError(f"it lacks the weight {lacking[0]}")
    return model, load_tokenizer(source, config=model.config)


def loading(name: str) -> AbstractContextManager[None]:
    return explained(f"the reward model {name}", _REMEDY, also=(RuntimeError,))


def _load_whole(kind: Any, source: str, dtype: str, **options: Any) -> Model:
    model, missing = load_checkpoint(kind, source, dtype=dtype, **options)
    _require_trained(source, missing)
    return model


def _require_trained(source: str, missing: Sequence[str]) -> None:
    if missing:
        raise UserError(
            f"{source} has no trained classifier head: it lacks {', '.join(missing[:4])}, "
            "so its scores would be random. Name a sequence classifier, or train one with "
            "--method reward_model."
        )


def _load_adapter_with_base(source: str, dtype: str) -> tuple[Model, Tokenizer]:
    """An adapter saved with its base weights, as `reward_model` does for 4-bit or resized ones."""
    model = _load_whole(AutoModelForSequenceClassification, source, dtype)
    avoid_4bit_cpu_kernel(model)
    if not getattr(model, "is_quantized", False):  # Merging into 4 bits would lose the adapter.
        for layer in model.modules():
            if isinstance(layer, LoraLayer):
                layer.merge()
    return model, load_tokenizer(source, config=model.config)


def _load_adapter(source: str, base: str, dtype: str) -> tuple[Model, Tokenizer]:
    require_plain_adapter(source)
    saved = _adapter_weights(source)
    has_config = Path(source, "config.json").is_file()
    config = load_config(source if has_config else base)
    if (width := _head_width(saved)) and width != config.num_labels:
        config.num_labels = width
    model, missing = load_checkpoint(
        AutoModelForSequenceClassification, base, dtype=dtype, config=config
    )
    require_same_base(source, base)
    _require_trained(source, [key for key in missing if key not in saved])
    has_tokenizer = read_json(source, "tokenizer_config.json")
    tokenizer = load_tokenizer(source if has_tokenizer else base, config=model.config)
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return PeftModel.from_pretrained(model, source).merge_and_unload(), tokenizer


def _adapter_weights(source: str) -> dict[str, torch.Tensor]:
    weights = load_peft_weights(source, device="cpu")
    return {key.removeprefix("base_model.model."): tensor for key, tensor in weights.items()}


def _head_width(saved: dict[str, torch.Tensor]) -> int | None:
    """An adapter does not record its number of labels, but its head's last layer shows it."""
    prefixes = ("score.", "classifier.", "classification_head.")
    head = [saved[key] for key in saved if key.startswith(prefixes) and "lora_" not in key]
    return min((len(tensor) for tensor in head if tensor.ndim == 2), default=None)
