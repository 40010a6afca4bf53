"""The settings of each family of methods."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from upweight.settings.base import Location, Settings

Share = Annotated[float, Field(ge=0, le=1)]
Estimator = Literal["kl", "abs", "mse", "full"]
Sampling = Literal["none", "good_priority", "good_random", "all_priority"]


class RatioSettings(Settings):
    reference: Location | None = None
    """The model to stay close to. Default: the starting model."""
    clip: PositiveFloat | Literal["off"] | None = None
    """Probability ratios are held within 1 ± clip. Default: 0.9 offline, 0.2 online."""
    kl_weight: NonNegativeFloat | None = None
    """Default: 0.05 for a_reg (0.1 in rounds), ppo and rloo, 0.2 for a_lol_kl, and otherwise 0."""


class OfflineSettings(Settings):
    rounds: PositiveInt | None = None
    """So many times: sample from the model, score, add to the logs, refit the baseline, train."""
    sampling: Sampling | None = None
    """How answers are drawn. Default: good_priority with advantages, else none."""
    shrink_steps: bool = False
    """Multiply --steps and --eval-every by the share with positive advantage, as published."""
    kl_estimator: Estimator = "full"
    """How the KL penalty is measured. Only full runs the reference during training."""
    reward_scale: Literal["auto", "none", "clamp", "sigmoid", "minmax"] = "auto"
    """How logged rewards are mapped to the objective's range."""
    max_value: PositiveFloat | None = None
    """The highest possible reward, where they are not rescaled. Default: from the data."""
    value_source: Literal["auto", "generations", "logs", "groups"] = "auto"
    """The baseline: fitted on the reference's answers or the logs, or a prompt's other answers."""
    value_epochs: PositiveInt = 10
    """Passes of the baseline's fit."""
    value_lr: PositiveFloat = 1e-4
    """The learning rate of the baseline's fit."""
    value_batch_size: PositiveInt = 16
    """Prompts per update of the baseline's fit."""
    value_prompts: PositiveInt = 2048
    """At most this many prompts' hidden states are held in memory for the baseline's fit."""
    refresh_threshold: NonNegativeFloat | None = None
    """Make the policy the reference whenever it beats the reference's metric by this much."""


class PreferenceSettings(Settings):
    beta: PositiveFloat = 0.1
    """DPO's inverse temperature: higher stays closer to the reference."""
    reference_free: bool = False
    """DPO without a reference."""
    sft_weight: NonNegativeFloat = 0.05
    """The weight of PRO's supervised term."""
    reward_loss: Literal["auto", "ranking", "regression"] = "auto"
    """What a reward model learns. auto: ranking, if the data compares answers."""


class RolloutSettings(Settings):
    samples: PositiveInt | None = None
    """Answers sampled per prompt. Default: 1 for ppo, 8 for grpo and rloo, 2 with --rounds."""
    temperature: PositiveFloat = 1.0
    """The temperature at which rollouts are sampled."""
    rollout_size: PositiveInt | None = None
    """Prompts per rollout or round. Default: 4 batches for ppo, 1 for grpo and rloo, else all."""


class OnlineSettings(Settings):
    rollout_epochs: PositiveInt | None = None
    """Passes over each rollout. Default: 2 for ppo, else 1."""
    target_kl: PositiveFloat | None = None
    """Leave a rollout early once the policy has moved this far from it, in nats per token."""


class PPOSettings(Settings):
    critic: Location = "shared"
    """shared: a value head on the policy. separate: its own copy of the model. Or a model."""
    gamma: Share = 1.0
    """The discount per token."""
    gae_lambda: Share = 0.95
    """1 uses whole returns, 0 trusts the critic after one token."""
    value_weight: NonNegativeFloat = 0.1
    """The weight of the value loss."""
    value_clip: PositiveFloat | Literal["off"] = 0.2
    """How far a value may move from its rollout's estimate before the loss is clipped."""
    whiten_advantages: bool = True
    """Standardise advantages over each update."""
    normalize_rewards: bool = True
    """Standardise rewards by their running mean and deviation."""
    adaptive_kl: PositiveFloat | None = None
    """Adapt --kl-weight to hold KL from the reference at this many nats per answer."""
    adaptive_kl_horizon: PositiveInt = 10_000
    """The number of answers over which --kl-weight adapts."""
