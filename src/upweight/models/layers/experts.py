"""LoRA for a mixture of experts, whose experts transformers stores as stacked 3D weights."""

from typing import Any

from torch import nn

# The projections that each fused weight stands for, by the names that they had as layers.
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj")}


def expert_weights(model: nn.Module) -> list[str]:
    """The names of the stacked experts' weights and of their routers'. None is a linear layer."""
    return [
        f"{name}.{key}"
        for name, module in model.named_modules()
        for key, weight in module.named_parameters(recurse=False)
        if (is_router(module) and key == "weight")
        or ("Experts" in type(module).__name__ and weight.dim() == 3)
    ]


def is_router(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Router")


def answers_to(weight: str, target: str) -> bool:
    """Whether one of --lora-targets names this weight, as `up_proj` names `gate_up_proj`."""
    module, _, key = weight.rpartition(".")
    names = [module] if key == "weight" else [f"{module}.{k}" for k in (key, *_FUSED.get(key, ()))]
    return any(f".{name}".endswith(f".{target}") for name in names)


def expert_lora_options(weights: list[str], rank: int, alpha: float) -> dict[str, Any]:
    """As PEFT does it: a weight that fuses two projections gets the rank of both."""
    return {
        "target_parameters": weights,
        "rank_pattern": {rf".*\.{key}": rank * len(parts) for key, parts in _FUSED.items()},
        "alpha_pattern": {rf".*\.{key}": alpha * len(parts) for key, parts in _FUSED.items()},
        "lora_dropout": 0.0,  # PEFT refuses it here. `make_trainable` sets it on linear layers.
    }
