"""4-bit weights through bitsandbytes, and checkpoints that come quantized."""

import logging
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoHfQuantizer

from upweight.errors import UserError
from upweight.models.storage.source import ModelSource, explained
from upweight.settings.model import ModelSettings

log = logging.getLogger(__name__)


def quantization_config(
    settings: ModelSettings, dtype: torch.dtype, skipped: list[str] | None
) -> BitsAndBytesConfig:
    if find_spec("bitsandbytes") is None:
        raise UserError("--quantize needs bitsandbytes: pip install bitsandbytes")
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=settings.quantize,
        bnb_4bit_use_double_quant=settings.double_quantize,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=skipped,
    )


def require_trainable(source: ModelSource) -> None:
    """Refuse a format that has no backward pass, before its weights are downloaded.

    Where its kernels are missing transformers would dequantize it, but the adapter would then
    not fit the same checkpoint on a machine that has them.
    """
    stored = getattr(source.config, "quantization_config", None)
    if not stored:
        return
    with explained(f"the model {source.base!r}"):
        is_known = AutoHfQuantizer.supports_quant_method(stored)
        if not is_known or AutoHfQuantizer.from_config(stored).is_trainable:
            return
    raise UserError(
        f"{source.base} is stored as {stored['quant_method']}, which cannot be trained. Give a "
        "bfloat16 checkpoint of it, or load it dequantized with transformers and pass that model."
    )


def warn_if_mostly_unquantized(model: nn.Module) -> None:
    quantized = whole = 0
    for weight in model.parameters():
        if state := getattr(weight, "quant_state", None):
            quantized += state.shape.numel()
        else:
            whole += weight.numel()
    if whole > quantized:
        log.warning(
            "--quantize leaves %.0f%% of the weights whole, so it saves little memory. "
            "bitsandbytes quantizes linear layers, but not embeddings or fused experts.",
            100 * whole / (whole + quantized),
        )


def avoid_4bit_cpu_kernel(model: Any) -> None:
    """In eval mode bitsandbytes repacks 4-bit weights for a kernel that has no backward pass.

    Every gradient is then silently zero, and outputs are rounded differently than in training.
    """
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False


def dequantize_model(model: Any) -> None:
    """transformers turns GPT-2's layers into `Linear`, whose weights would be saved transposed."""
    transposed = [n for n, m in model.named_modules() if getattr(m, "source_cls", None) is Conv1D]
    model.dequantize()
    for name in transposed:
        linear = model.get_submodule(name)
        layer = Conv1D(linear.out_features, linear.in_features)
        layer.weight, layer.bias = nn.Parameter(linear.weight.T.contiguous()), linear.bias
        model.set_submodule(name, layer)
