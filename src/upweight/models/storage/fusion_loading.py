"""Telling a fusion T5 from a plain one. The configuration does not say, so the weights must."""

from collections.abc import Mapping
from typing import Any

from peft import load_peft_weights
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from upweight.errors import UserError
from upweight.models.layers.fusion_t5 import (
    FUSION_LAYERS,
    T5ForMultimodalGeneration,
    is_fusion_weight,
)
from upweight.models.storage.source import ModelSource, explained, find_file, weight_files

_OLDER_LAYOUT = {rf"^{layer}\.": f"encoder.{layer}." for layer in FUSION_LAYERS}


def fusion_options(source: ModelSource, feature_width: int | None) -> dict[str, Any]:
    """The options that load this model as a fusion T5. Empty for any other model."""
    if source.config.model_type != "t5":
        return {}
    with explained(f"the model {source.base!r}"):
        stored = _fusion_weights(source.base)
    is_declared = T5ForMultimodalGeneration.__name__ in str(source.config.architectures)
    is_new = not (stored or is_declared)
    width = _image_width(stored)
    if not is_new and width is None:
        raise UserError(
            f"{source.base} is a fusion T5, but lacks the weight encoder.image_dense.weight. "
            "Give the whole checkpoint."
        )
    if is_new and source.adapter:
        with explained(f"the adapter {source.adapter!r}"):
            width = _image_width(load_peft_weights(source.adapter, device="cpu"))
    if width and feature_width and width != feature_width:
        raise UserError(
            f"{source.adapter or source.base} takes image features of width {width}, and "
            f"--image-features gives {feature_width}. Give the features that it was trained on."
        )
    if not (width := width or feature_width):
        return {}
    return {"image_width": width, "fusion_is_new": is_new, "key_mapping": _OLDER_LAYOUT}


def _image_width(weights: Mapping[str, Tensor]) -> int | None:
    widths = (w.shape[1] for name, w in weights.items() if name.endswith("image_dense.weight"))
    return next(widths, None)


def _fusion_weights(model: str) -> dict[str, Tensor]:
    """Their shapes, without their values."""
    files = {file for key, file in weight_files(model).items() if is_fusion_weight(key)}
    stored = (load_state_dict(find_file(model, file), map_location="meta") for file in files)
    return {key: w for weights in stored for key, w in weights.items() if is_fusion_weight(key)}
