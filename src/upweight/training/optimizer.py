"""Optimizers and the learning-rate schedule."""

import importlib.util
import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Parameter

from upweight.errors import UserError
from upweight.settings.base import flag
from upweight.settings.optimizer import OptimizerSettings

log = logging.getLogger(__name__)

_BITSANDBYTES = ("adamw_8bit", "paged_adamw", "paged_adamw_8bit")
_READERS = {
    "adam_beta1": ("adamw", *_BITSANDBYTES),
    "adam_beta2": ("adamw", *_BITSANDBYTES),
    "adam_epsilon": ("adamw", *_BITSANDBYTES),
    "amsgrad": ("adamw",),
    "momentum": ("sgd",),
}
"""The optimizers that read each setting, where not all do."""
_FUSED_DEVICES = {"cpu", "cuda", "mps", "xpu"}
_PAGING_DEVICES = {"cuda", "xpu"}


def check_optimizer(settings: OptimizerSettings, sharded: bool = False) -> None:
    """Refuse what is sure to fail or to be ignored, before any model loads."""
    for name, readers in _READERS.items():
        changed = getattr(settings, name) != OptimizerSettings.model_fields[name].default
        if changed and settings.optimizer not in readers:
            raise UserError(
                f"{flag(name)} has no effect on --optimizer {settings.optimizer}. "
                f"Leave it out, or use --optimizer {' or '.join(readers)}."
            )
    if sharded and settings.optimizer not in ("adamw", "sgd"):
        raise UserError(
            f"--optimizer {settings.optimizer} keeps state that cannot be sharded. "
            "Use adamw or sgd, or --parallel ddp."
        )
    if settings.optimizer in _BITSANDBYTES and importlib.util.find_spec("bitsandbytes") is None:
        raise UserError(
            f"--optimizer {settings.optimizer} needs bitsandbytes. "
            "Run `pip install 'upweight[quantize]'`, or use --optimizer adamw."
        )


def build_optimizer(
    parameters: Mapping[str, Parameter], settings: OptimizerSettings, lr: float
) -> torch.optim.Optimizer:
    """An optimizer whose state holds only JSON values and tensors that share no memory."""
    check_optimizer(settings)
    groups = _decay_groups(parameters, settings.weight_decay)
    devices = {parameter.device.type for parameter in parameters.values()}
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=lr, momentum=settings.momentum)
    if settings.optimizer == "adafactor":
        # torch's Adafactor scales each step by the weight's size, so LoRA's zeros would not move.
        from transformers.optimization import Adafactor

        return Adafactor(groups, lr=lr, scale_parameter=False, relative_step=False)
    adam: dict[str, Any] = {
        "lr": lr,
        "betas": (settings.adam_beta1, settings.adam_beta2),
        "eps": settings.adam_epsilon,
    }
    if settings.optimizer in _BITSANDBYTES:
        return _bitsandbytes_adamw(settings.optimizer, groups, devices, adam)
    fused = devices <= _FUSED_DEVICES
    return torch.optim.AdamW(groups, amsgrad=settings.amsgrad, fused=fused, **adam)


def _decay_groups(parameters: Mapping[str, Parameter], decay: float) -> list[dict[str, Any]]:
    """Matrices decay. Biases and norms do not."""
    matrices = [parameter for parameter in parameters.values() if parameter.ndim > 1]
    vectors = [parameter for parameter in parameters.values() if parameter.ndim <= 1]
    groups = [(matrices, decay), (vectors, 0.0)]
    return [{"params": members, "weight_decay": rate} for members, rate in groups if members]


def _bitsandbytes_adamw(
    name: str, groups: list[dict[str, Any]], devices: set[str], adam: dict[str, Any]
) -> torch.optim.Optimizer:
    if unserved := devices - _PAGING_DEVICES - {"cpu"}:
        raise UserError(
            f"--optimizer {name} does not run on {', '.join(sorted(unserved))}. "
            "Use --optimizer adamw, or adafactor to save memory."
        )
    from bitsandbytes.optim import AdamW

    paged = name.startswith("paged")
    if paged and not devices <= _PAGING_DEVICES:
        log.info("Only GPU memory can be paged, so %s runs here without paging.", name)
        paged = False
    optimizer = AdamW(groups, optim_bits=8 if name.endswith("8bit") else 32, is_paged=paged, **adam)
    optimizer.register_state_dict_post_hook(_unshare_codebooks)
    return optimizer


def page_again(optimizer: Any) -> None:
    """bitsandbytes loads a paged optimizer's moments as ordinary tensors, which never page."""
    if getattr(optimizer, "is_paged", False):
        for weight, state in optimizer.state.items():
            for key in ("state1", "state2"):
                state[key] = optimizer.get_state_buffer(weight, state[key].dtype).copy_(state[key])


def _unshare_codebooks(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """All 8-bit states point to the same two codebooks, which safetensors refuses to store."""
    saved["state"] = {
        index: {key: value.clone() if "qmap" in key else value for key, value in state.items()}
        for index, state in saved["state"].items()
    }


def lr_factor(step: int, total_steps: int, settings: OptimizerSettings) -> float:
    """The share of the peak rate at an update, counted from 0.

    The rate reaches zero just before the first update and just after the last, never at one.
    """
    warmup = settings.warmup_steps
    if step < warmup:
        return (step + 1) / (warmup + 1)
    if settings.schedule == "constant":
        return 1.0
    progress = min((step - warmup) / max(total_steps - warmup, 1), 1.0)
    return 1 - progress if settings.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
