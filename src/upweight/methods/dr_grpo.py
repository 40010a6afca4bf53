"""Dr. GRPO (Liu et al., 2025): GRPO without the two divisions that bias it.

Advantages are not divided by their deviation, which favours the easiest and hardest prompts. The
loss is divided by the length limit, and not by lengths that the policy itself chose.
"""

from upweight.losses.batch import Batch
from upweight.losses.policy_gradient import advantage_weighted
from upweight.losses.records import Loss
from upweight.methods.grpo import grpo_loss
from upweight.methods.method import Method
from upweight.settings.losses import PolicyGradientSettings
from upweight.sources.online.source import Rollouts


@advantage_weighted
def dr_grpo_loss(batch: Batch, settings: PolicyGradientSettings) -> Loss:
    """Summed over completions."""
    by_token = grpo_loss(batch, settings)
    return Loss(by_token.total / batch.max_tokens, by_token.metrics)


DR_GRPO = Method(
    "dr_grpo",
    Rollouts(),
    dr_grpo_loss,
    PolicyGradientSettings,
    {"clip": 0.2, "kl_weight": 0.0, "scale_rewards": "none"},
)
