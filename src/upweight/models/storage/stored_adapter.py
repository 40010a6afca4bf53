"""Loading a saved PEFT adapter. One that fits only in part is refused."""

from typing import Any

from peft import (
    PeftConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    load_peft_weights,
    set_peft_model_state_dict,
)

from upweight.errors import UserError
from upweight.models.layers.adapters import classifier_parts
from upweight.models.layers.experts import expert_weights


def load_adapter(model: Any, adapter: str, base: str, is_classifier: bool) -> Any:
    """The adapter is left trainable, and will be saved as one of `base`."""
    config = PeftConfig.from_pretrained(adapter)
    config.base_model_name_or_path = base
    stored = load_peft_weights(adapter, device="cpu")
    if expert_weights(model) and not getattr(config, "target_parameters", True):
        # PEFT would take a shared expert's `up_proj` to mean the fused experts too.
        layers = {key.partition(".lora_")[0] for key in stored if ".lora_" in key}
        names = {layer.removeprefix("base_model.model.") for layer in layers}
        if names <= dict(model.named_modules()).keys():
            config.target_modules = names
    try:
        if is_classifier and config.task_type != "SEQ_CLS":
            return _with_new_head(model, config, stored)
        model = PeftModel.from_pretrained(
            model, adapter, config=config, is_trainable=True, strict_adapter_check="error"
        )
    except (RuntimeError, KeyError, ValueError) as error:
        raise UserError(
            f"The adapter {adapter} does not fit {base} as a {type(model).__name__}: "
            f"{' '.join(str(error).split())[:200]}\n"
            "Name its own model with --base-model, or merge it first (upweight export --merge)."
        ) from error
    # Other trainers store whole embeddings with an adapter, which must then stay with it.
    own = get_peft_model_state_dict(model, save_embedding_layers=False)
    model.saves_embeddings = bool(stored.keys() - own.keys())
    return model


def _with_new_head(model: Any, config: Any, stored: dict[str, Any]) -> Any:
    """A language model's adapter, continued under a classifier's head."""
    config.task_type, config.inference_mode = "SEQ_CLS", False
    config.modules_to_save = classifier_parts(model)
    model = get_peft_model(model, config)
    fresh = get_peft_model_state_dict(model, save_embedding_layers=False)
    if stray := sorted(stored.keys() - fresh.keys()):
        raise ValueError(f"there is no place for {stray[0]}")
    set_peft_model_state_dict(model, fresh | stored)
    return model
