"""Finding and loading a reward model, whatever the layout of its files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer
from transformers import PreTrainedModel as Model
from transformers import PreTrainedTokenizerBase as Tokenizer
from transformers.utils import cached_file

from upweight.errors import UserError
from upweight.rewards import heads
from upweight.settings.stored import model_folder


def load_classifier(name: str, dtype: str) -> tuple[Model, Tokenizer]:
    source = model_folder(name)
    with loading(name):
        if adapter := read_json(source, "adapter_config.json"):
            if any(Path(source).glob("model*.safetensors")):
                return _load_adapter_with_base(source, dtype)
            return _load_adapter(source, model_folder(adapter["base_model_name_or_path"]), dtype)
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
        return model, load_tokenizer(source, model)


def read_json(source: str, filename: str) -> Any:
    """One of a model's JSON files, or None if it has no such file."""
    path = cached_file(
        source,
        filename,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=filename == "config.json",
    )
    return path and json.loads(Path(path).read_text(encoding="utf-8"))


def load_tokenizer(source: str, model: Model) -> Tokenizer:
    tokenizer = AutoTokenizer.from_pretrained(source, config=model.config, trust_remote_code=False)
    # Without tokenizer files, transformers builds one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise OSError("it has no tokenizer files")
    return tokenizer


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Explain a failure to load. transformers' table of missing weights gives way to ours."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError, UnpicklingError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"Cannot load the reward model {name}: {cause}. Give a hub id that this machine can "
            "download, or a folder with a model and its tokenizer."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _load(kind: Any, source: str, dtype: str, **options: Any) -> tuple[Model, set[str]]:
    """The model, and the names of the weights that its checkpoint did not supply."""
    model, report = kind.from_pretrained(
        source, dtype=dtype, output_loading_info=True, trust_remote_code=False, **options
    )
    return model, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


def _load_whole(kind: Any, source: str, dtype: str, **options: Any) -> Model:
    model, missing = _load(kind, source, dtype, **options)
    _require_trained(source, missing)
    return model


def _require_trained(source: str, missing: set[str]) -> None:
    if missing:
        raise UserError(
            f"{source} has no trained classifier head: it lacks {', '.join(sorted(missing)[:4])}, "
            "so its scores would be random. Name a sequence classifier, or train one with "
            "--method reward_model."
        )


def _load_adapter_with_base(source: str, dtype: str) -> tuple[Model, Tokenizer]:
    """As `reward_model` saves it: with the frozen weights, which may be 4-bit or have grown."""
    from peft.tuners.lora import LoraLayer

    model = _load_whole(AutoModelForSequenceClassification, source, dtype)
    quantized = getattr(model, "is_quantized", False)
    for layer in model.modules():
        if isinstance(layer, LoraLayer) and not quantized:  # 4 bits would round the adapter away.
            layer.merge()
        elif hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False  # That kernel rounds otherwise than training.
    return model, load_tokenizer(source, model)


def _load_adapter(source: str, base: str, dtype: str) -> tuple[Model, Tokenizer]:
    from peft import PeftModel, load_peft_weights

    saved: dict[str, torch.Tensor] = {
        key.removeprefix("base_model.model."): tensor
        for key, tensor in load_peft_weights(source, device="cpu").items()
    }
    has_config = Path(source, "config.json").is_file()
    config = AutoConfig.from_pretrained(source if has_config else base, trust_remote_code=False)
    # An adapter does not record its number of labels, but its head's last layer shows it.
    widths = [len(tensor) for key, tensor in saved.items() if _is_head_matrix(key, tensor)]
    if widths and min(widths) != config.num_labels:
        config.num_labels = min(widths)
    model, missing = _load(
        AutoModelForSequenceClassification, base, dtype, config=config, ignore_mismatched_sizes=True
    )
    _require_trained(source, missing - saved.keys())
    tokenizer = load_tokenizer(
        source if read_json(source, "tokenizer_config.json") else base, model
    )
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return PeftModel.from_pretrained(model, source).merge_and_unload(), tokenizer


def _is_head_matrix(key: str, tensor: torch.Tensor) -> bool:
    in_head = key.startswith(("score.", "classifier.", "classification_head."))
    return in_head and tensor.ndim == 2 and "lora_" not in key
