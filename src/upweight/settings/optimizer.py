"""How gradients become updates."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from upweight.settings.base import Settings

Fraction = Annotated[float, Field(ge=0, lt=1)]


class OptimizerSettings(Settings):
    """The optimizer and its schedule."""

    optimizer: Literal[
        "adamw", "adamw_8bit", "paged_adamw", "paged_adamw_8bit", "adafactor", "sgd"
    ] = "adamw"
    """The 8-bit and paged variants need bitsandbytes. On a CPU nothing is paged."""
    lr: NonNegativeFloat | None = None
    """The peak learning rate. Default: 2e-4 with LoRA, or up to 1e-3 for a short run of a model
    under 500M weights, and 2e-5 without."""
    schedule: Literal["constant", "linear", "cosine"] = "linear"
    """How the learning rate falls to zero after the warm-up."""
    warmup_steps: NonNegativeInt = 0
    """Updates over which the learning rate rises."""
    weight_decay: NonNegativeFloat = 0.0
    """Applies to matrices, not to biases or norms."""
    adam_beta1: Fraction = 0.9
    """Decay of AdamW's mean gradient."""
    adam_beta2: Fraction = 0.999
    """Decay of AdamW's mean squared gradient."""
    adam_epsilon: PositiveFloat = 1e-8
    """Added to AdamW's denominator."""
    amsgrad: bool = False
    """Use the AMSGrad form of AdamW."""
    momentum: Fraction = 0.0
    """SGD's momentum."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Gradients are scaled down to this norm. 0 turns clipping off."""
