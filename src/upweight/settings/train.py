"""Everything that `train` takes."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from upweight.settings.base import Location, Settings, Several
from upweight.settings.data import ReadSettings
from upweight.settings.decoding import DecodingSettings, MetricSettings
from upweight.settings.methods import (
    OfflineSettings,
    OnlineSettings,
    PPOSettings,
    PreferenceSettings,
    RatioSettings,
)
from upweight.settings.model import AdapterSettings, ModelSettings
from upweight.settings.optimizer import OptimizerSettings
from upweight.settings.prompts import PromptSettings
from upweight.settings.rewards import RewardSettings


class RunSettings(Settings):
    method: str = "a_lol"
    """The training method."""
    data: Location
    """A file, a folder of splits or a hub data set id."""
    out: Location
    """The run folder."""
    task: str | None = None
    """Take a published task's prompt layout, rewards, stop rules and metric as defaults."""
    val: Location | None = None
    """Data that chooses the best model. Default: a share of the prompts. none: keep the last."""
    test: Location | None = None
    """Data for the final verdict. Default: a share of the prompts. none: no verdict."""
    steps: PositiveInt | None = None
    """The exact number of optimizer updates."""
    epochs: PositiveFloat | None = None
    """Passes over the data, in place of --steps. Default: 1."""
    batch_size: PositiveInt = 16
    """Per update: answers offline, pairs or rankings for preferences, prompts online."""
    eval_every: PositiveInt | None = None
    """Updates between validations. Default: from --validations."""
    validations: PositiveInt = 4
    """How many validations to spread over the run."""
    eval_prompts: PositiveInt = 256
    """At most this many prompts are used for validation, and as many for the verdict."""
    eval_temperature: NonNegativeFloat = 0.0
    """The temperature of answers generated for validation and the verdict. 0 is greedy."""
    eval_samples: PositiveInt = 1
    """Answers generated per held-out prompt."""
    select: str | None = None
    """The validation figure that chooses the best model. Default: reward, if there is one."""
    save_every: PositiveInt | None = None
    """Updates between checkpoints. Default: at each validation."""
    resume: bool = False
    """Continue the run in --out from its last checkpoint."""
    dry_run: bool = False
    """Check the settings and the data, print them, and stop before any model loads."""
    trackers: Several[str] = []
    """Also log to tensorboard, wandb or another of accelerate's trackers."""


class TrainSettings(
    PPOSettings,
    OnlineSettings,
    PreferenceSettings,
    OfflineSettings,
    RatioSettings,
    MetricSettings,
    DecodingSettings,
    OptimizerSettings,
    AdapterSettings,
    RewardSettings,
    PromptSettings,
    ReadSettings,
    ModelSettings,
    RunSettings,
):
    pass
