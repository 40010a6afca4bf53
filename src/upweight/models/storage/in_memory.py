"""Saving models and tokenizers that are given as Python objects."""

import copy
import logging
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from safetensors.torch import save_file
from transformers import AutoProcessor, PreTrainedModel, PreTrainedTokenizerBase

from upweight.errors import UserError
from upweight.models.storage.saving import save_as_loaded
from upweight.models.storage.source import LOAD_FAILURES, load_checkpoint, load_tokenizer, read_json
from upweight.runtime.saved_inputs import write_by_contents

# These initializations rewrite the base weights, which must not happen again at loading.
_REWRITING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")

log = logging.getLogger(__name__)


def save_loaded(setting: str, value: Any, root: Path) -> str:
    if setting == "tokenizer" and isinstance(value, PreTrainedTokenizerBase):
        return write_by_contents(root, "tokenizer", value.save_pretrained)
    modules = value.modules() if isinstance(value, torch.nn.Module) else ()
    model = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if model is None or setting == "tokenizer":
        kind = "tokenizer" if setting == "tokenizer" else "or PEFT model"
        raise UserError(
            f"{setting} must be a name, a path or a transformers {kind}, "
            f"not a {type(value).__name__}."
        )
    if isinstance(value, PeftModel) and value.active_peft_config.is_prompt_learning:
        raise UserError(f"{setting} tunes a prompt. Give an adapter such as LoRA.")
    adapter, base = _active_adapter(model), _without_adapters(model)
    name = base.name_or_path
    if not _equals_its_files(base):
        name = write_by_contents(root, "model", partial(_save_model, base))
        log.info("No files hold the %s as it is in memory, so it was saved to %s.", setting, name)
    if adapter is None:
        return name
    return write_by_contents(root, "adapter", partial(_save_adapter, model, adapter, name))


def _active_adapter(model: Any) -> str | None:
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    names = {name for layer in layers for name in layer.active_adapters}
    if len(names) > 1 or any(layer.merged or layer.disable_adapters for layer in layers):
        raise UserError(
            "The model's adapters are merged, disabled, or active several at once. "
            "Leave one active and unmerged, or give model.merge_and_unload()."
        )
    return min(names, default=None)


def _without_adapters(model: Any) -> Any:
    """A copy that shares the model's tensors, since PEFT's `unload` would change the model."""
    base = copy.deepcopy(model, {id(t): t for t in (*model.parameters(), *model.buffers())})
    for module in list(base.modules()):
        for name, child in module.named_children():
            if isinstance(child, BaseTunerLayer):
                setattr(module, name, child.get_base_layer())
            elif isinstance(child, AuxiliaryTrainingWrapper):
                setattr(module, name, child.original_module)
    base._hf_peft_config_loaded = False  # or `save_pretrained` would look for an adapter
    return base


def _equals_its_files(model: Any) -> bool:
    if not model.name_or_path or getattr(model, "is_quantized", False):
        return False
    try:
        if "quantization_config" in read_json(model.name_or_path, "config.json"):
            return False  # It was dequantized as it loaded, which depends on the machine.
        stored, _ = load_checkpoint(type(model), model.name_or_path)
    except Exception:  # If the files do not load, for any reason, the model is saved anew.
        return False
    ours, theirs = model.state_dict(), stored.state_dict()
    return (
        ours.keys() == theirs.keys()
        and _configuration(model) == _configuration(stored)
        and all(torch.equal(ours[key].cpu(), theirs[key]) for key in ours)
    )


def _configuration(model: Any) -> tuple[object, ...]:
    return model.config.to_diff_dict() | {"dtype": None}, getattr(model, "generation_config", None)


def _save_model(model: Any, folder: Path) -> None:
    """With the tokenizer and the image processor of the checkpoint that it came from, if any."""
    save_as_loaded(model, folder)  # Its owner may have removed layers, or changed its settings.
    for load in (load_tokenizer, AutoProcessor.from_pretrained) if model.name_or_path else ():
        with suppress(*LOAD_FAILURES):
            load(model.name_or_path, trust_remote_code=False).save_pretrained(folder)


def _save_adapter(model: Any, adapter: str, base: str, folder: Path) -> None:
    config = copy.copy(model.peft_config[adapter])
    config.base_model_name_or_path = str(Path(base).resolve()) if Path(base).exists() else base
    if str(getattr(config, "init_lora_weights", "")).lower().startswith(_REWRITING_INITS):
        config.init_lora_weights = True
    # A set's order changes from one process to the next, and the folder's name must not.
    vars(config).update({k: sorted(v) for k, v in vars(config).items() if isinstance(v, set)})
    config.save_pretrained(folder)
    weights = get_peft_model_state_dict(model, adapter_name=adapter, save_embedding_layers=False)
    named = {f"base_model.model.{key}": weight.cpu().clone() for key, weight in weights.items()}
    save_file(named, folder / "adapter_model.safetensors")
