"""The settings that several losses share. One that is a single method's own is in its file."""

import math
from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat

from upweight.settings.base import Settings


class KLSettings(Settings):
    """The penalty for leaving the reference."""

    kl_weight: NonNegativeFloat | None = None
    """The weight of the KL penalty."""


class ClipSettings(Settings):
    """The bounds on a probability ratio."""

    clip: PositiveFloat | Literal["off"] | None = None
    """Probability ratios are held within 1 ± clip, unless --clip-high moves the upper bound.
    off: no bounds."""

    @property
    def ratio_bounds(self) -> tuple[float, float]:
        clip = math.inf if self.clip in ("off", None) else float(self.clip)
        return 1 - clip, 1 + clip


class WeightedSettings(KLSettings):
    """For losses that imitate logged answers by weight."""

    kl_estimator: Literal["kl", "abs", "mse", "full"] = "full"
    """How the KL penalty is measured: by a token's log-ratio d (kl), |d| (abs) or d²/2 (mse), or
    over the vocabulary (full). Only full runs the reference during training."""


class ImportanceSettings(ClipSettings, WeightedSettings):
    """For those that also weigh an answer by its clipped ratio to the reference."""


class PolicyGradientSettings(ClipSettings, KLSettings):
    """For losses on the policy's own samples."""

    clip_high: PositiveFloat | Literal["off"] | None = None
    """Ratios may rise to 1 + clip_high, in place of 1 + clip."""
    entropy_weight: NonNegativeFloat = 0.0
    """The weight of a bonus for the policy's entropy, in nats a token. It slows training."""

    @property
    def ratio_bounds(self) -> tuple[float, float]:
        low, high = super().ratio_bounds
        if self.clip_high is None:
            return low, high
        return low, math.inf if self.clip_high == "off" else 1 + self.clip_high


class BetaSettings(Settings):
    """For losses on compared or labelled answers."""

    beta: PositiveFloat = 0.1
    """The scale of the implicit reward. With a reference, higher stays closer to it."""
