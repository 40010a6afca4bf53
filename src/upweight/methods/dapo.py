"""DAPO (Yu et al., 2025): GRPO's loss, in a recipe for long answers.

A higher upper clip lets unlikely tokens grow. Prompts whose rewards are all equal are replaced,
and answers that were cut off are not trained on.
"""

from upweight.methods.grpo import grpo_loss
from upweight.methods.method import Method
from upweight.settings.losses import PolicyGradientSettings
from upweight.sources.online.source import Rollouts

DAPO = Method(
    "dapo",
    Rollouts(batches=4),
    grpo_loss,
    PolicyGradientSettings,
    {"clip": 0.2, "clip_high": 0.28, "kl_weight": 0.0, "max_resamples": 3, "mask_truncated": True},
)
