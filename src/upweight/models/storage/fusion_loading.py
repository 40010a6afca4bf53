"""Telling a fusion T5 from a plain one. The configuration does not say, so the weights must."""

import json
from collections.abc import Mapping
from pathlib import Path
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
from upweight.models.storage.source import ModelSource, explained, find_file

_OLDER_LAYOUT = {rf"^{layer}\.": f"encoder.{layer}." for layer in FUSION_LAYERS}


def fusion_options(source: ModelSource, feature_width: int | None) -> dict[str, Any]:
    """What loading takes to make this a fusion T5. Empty if it is not to be one."""
    if source.config.model_type != "t5":
        return {}
    with explained(f"the model {source.base!r}"):
        stored = _fusion_weights(source.base)
    is_new = not stored and T5ForMultimodalGeneration.__name__ not in str(
        source.config.architectures
    )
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
    for name in ("model.safetensors", "pytorch_model.bin"):
        files = [find_file(model, name)]
        if not files[0] and (index := find_file(model, f"{name}.index.json")):
            shards = json.loads(Path(index).read_bytes())["weight_map"]
            files = [
                find_file(model, s) for s in {shards[k] for k in shards if is_fusion_weight(k)}
            ]
        elif not files[0]:
            continue
        stored = (load_state_dict(file, map_location="meta") for file in files if file)
        return {key: w for weights in stored for key, w in weights.items() if is_fusion_weight(key)}
    return {}
