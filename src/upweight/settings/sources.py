"""The settings of the sources of groups."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from upweight.settings.base import Data, Location, Settings, Several

Share = Annotated[float, Field(ge=0, le=1)]


class ReferenceSettings(Settings):
    """The model that a policy is compared with."""

    reference: Location | None = None
    """The model to stay close to. Default: the starting model."""


class KeepSettings(Settings):
    """The model's other jobs, which training is to leave as they are."""

    keep: Data | None = None
    """Prompts on which to hold the model to its old answers, and to report the drift.
    --prompt-template does not apply to them."""
    keep_weight: NonNegativeFloat = 1.0
    """How hard it is held: the weight of the KL per token. 0 only reports the drift."""


class BaselineSettings(Settings):
    """How logged rewards become advantages."""

    reward_scale: Literal["auto", "none", "clamp", "sigmoid", "minmax"] = "auto"
    """How logged rewards are mapped to the objective's range. minmax is linear, and unlike auto
    clamps no outliers."""
    max_value: PositiveFloat | None = None
    """The highest possible reward, where they are not rescaled. Default: from the data."""
    value_source: Literal["auto", "generations", "logs", "groups"] = "auto"
    """Where the baseline, a prompt's usual reward, comes from. It is predicted from the reference's
    answers (generations) or from the logs, or is the mean of its other answers (groups)."""
    value_epochs: PositiveInt = 10
    """Passes over the data when the baseline is predicted."""
    value_lr: PositiveFloat = 1e-4
    """The learning rate of the baseline's fit."""
    value_batch_size: PositiveInt = 16
    """Prompts per update of the baseline's fit."""
    value_prompts: PositiveInt = 2048
    """At most this many prompts' hidden states are held in memory for the baseline's fit."""
    rounds: PositiveInt | None = None
    """This many times, add new scored answers from the model to the logs, and train on."""


class DrawSettings(Settings):
    """How the good ones among logged answers are drawn."""

    sampling: Literal["none", "good_priority", "good_random", "all_priority"] | None = None
    """How answers are picked: in shuffled passes, or the good ones by their score or evenly.
    Only all_priority also picks rejected ones."""
    shrink_steps: bool = False
    """Multiply --steps and --eval-every by the share with positive advantage, as published."""
    refresh_threshold: NonNegativeFloat | None = None
    """Make the policy the reference whenever it beats the reference's metric by this much.
    The baselines, the advantages and the run's length are then worked out again."""

    @property
    def draws_by_weight(self) -> bool:
        return self.sampling not in (None, "none")


class ImitationSettings(Settings):
    """For a method that imitates answers without weighing them."""

    imitate: Literal["good", "all"] = "good"
    """Which rated answers to imitate: those above the middle of the scale, or all. Rejected ones
    are left out either way."""


class PreferenceSettings(Settings):
    """How compared or labelled answers are read. Each source takes one of these."""

    reference_free: bool = False
    """Compare the log-probs themselves, without a reference."""
    desirable_above: float | None = None
    """An answer with a higher score is desirable, and the others are not. Default: the mean."""
    reward_loss: Literal["auto", "ranking", "regression"] = "auto"
    """What a reward model learns. auto: ranking, if the data compares answers."""
    reward_templates: Annotated[Several[str], Field(max_length=2)] = []
    """What a reward model reads, as an hf: reward's template and then its pair_template. They are
    stored with the model. Default: the prompt and the answer."""


class RolloutSettings(Settings):
    """How much is sampled to train on, online and in rounds."""

    samples: PositiveInt | None = None
    """Answers sampled per prompt; 2 with --rounds."""
    temperature: PositiveFloat = 1.0
    """The temperature at which rollouts are sampled."""
    rollout_size: PositiveInt | None = None
    """Prompts per rollout or round. Default: 1 or 4 batches, by the method. For a round, 64 on a
    CPU and 512 on an accelerator."""
    keep_rollouts: bool = False
    """Keep every sample with its prompt and scores in rollouts/, and send them to --trackers."""


class OnlineSettings(Settings):
    """How a rollout is trained on."""

    rollout_epochs: PositiveInt | None = None
    """Passes over each rollout."""
    target_kl: PositiveFloat | None = None
    """Leave a rollout early once the policy has moved this far from it, in nats per token."""
    mask_truncated: bool = False
    """Do not train on answers that were cut off. Their rewards still count in the baseline."""
    truncation_penalty: NonNegativeFloat = 0.0
    """Take this off the reward of an answer that was cut off."""
    truncation_buffer: NonNegativeInt = 0
    """Let that penalty grow from 0 over this many tokens before the limit."""
    max_staleness: Annotated[int, Field(ge=0, le=1)] = 0
    """1 samples and scores the next rollout while this one trains."""
    importance_cap: Annotated[float, Field(ge=1)] = 2.0
    """The highest importance weight of a token that a server or older weights sampled."""


class GroupSettings(Settings):
    """For advantages that compare the answers to one prompt."""

    scale_rewards: Literal["group", "batch", "none", "each"] = "group"
    """Divide advantages by the deviation of the prompt's rewards, of the rollout's, or not.
    each standardises every reward by itself before they are summed, as in GDPO."""
    max_resamples: NonNegativeInt = 0
    """Replace prompts whose rewards are all equal, by sampling up to this many more rollouts.
    That costs reward calls, and goes through the data faster than --epochs counts."""


class CriticSettings(Settings):
    """For advantages from a critic."""

    critic: Location = "shared"
    """shared: a value head on the policy. separate: its own copy of the model. Or a model with
    the same vocabulary, or ARES's value_function.pth."""
    gamma: Share = 1.0
    """The discount per token."""
    gae_lambda: Share = 0.95
    """1 uses whole returns, 0 trusts the critic after one token."""
    whiten_advantages: bool = True
    """Standardise advantages over each update."""
    normalize_rewards: bool = True
    """Standardise rewards by their running mean and deviation."""
    group_baseline: bool = True
    """Before standardising a reward, take off the mean of its prompt's other --samples."""
    adaptive_kl: PositiveFloat | None = None
    """Adapt --kl-weight to hold KL from the reference at this many nats per answer."""
    adaptive_kl_horizon: PositiveInt = 10_000
    """The number of answers over which --kl-weight adapts."""
