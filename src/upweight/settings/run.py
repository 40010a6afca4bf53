"""What every training run has: its method, data, budget and checkpoints."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from upweight.settings.base import Data, Location, Settings, Several


class RunSettings(Settings):
    """What is trained on what, and what is kept."""

    method: str = "auto"
    """A name, or FILE.py:NAME for your own. auto chooses by the data, rewards and hardware."""
    data: Data
    """One or more files, a folder of splits or a hub data set id."""
    out: Location
    """The run folder."""
    task: str | None = None
    """Take a published task's prompt layout, rewards, stop rules and metric as defaults."""
    val: Data | None = None
    """Data that chooses the best model. Default: a share of the prompts. none: keep the last."""
    test: Data | None = None
    """Data for the final verdict. Default: a share of the prompts. none: no verdict."""
    train_prompts: PositiveInt | None = None
    """Train on at most this many prompts, chosen at random."""
    select: str | None = None
    """The validation metric that chooses the best model. Default: reward, or else agreement.
    A held-out loss is loss for a_topr, regression_loss for a_reg, weighted_nll for the A-LoL
    family, and preference_loss for pairs and labels."""
    save_every: PositiveInt | None = None
    """Updates between checkpoints. Default: at each validation."""
    keep_models: bool = False
    """Keep the model of every checkpoint, as checkpoints/model-STEP."""
    resume: bool = False
    """Continue the run in --out from its last checkpoint."""
    dry_run: bool = False
    """Check the settings and the data, estimate steps, tokens and memory, and load no weights."""
    processes: PositiveInt | None = None
    """How many processes --dry-run estimates for. Default: those of the launch."""
    trackers: Several[str] = []
    """Also log to tensorboard, wandb or another of accelerate's trackers."""


class BudgetSettings(Settings):
    """How long a run trains, and how often it validates."""

    steps: PositiveInt | None = None
    """The exact number of optimizer updates."""
    epochs: PositiveFloat | None = None
    """Passes over the data, in place of --steps. Default: 1, or up to 5 on little data."""
    batch_size: PositiveInt = 16
    """How many logged answers, pairs or (for online methods) prompts make one update."""
    eval_every: PositiveInt | None = None
    """Updates between validations. Default: from --validations."""
    validations: PositiveInt = 4
    """How many validations to spread over the run."""


class HeldOutSettings(Settings):
    """How held-out prompts are answered."""

    eval_prompts: PositiveInt = 256
    """At most this many prompts are used for validation, and as many for the verdict."""
    eval_temperature: NonNegativeFloat = 0.0
    """The temperature of answers generated for validation and the verdict. 0 is greedy."""
    eval_samples: PositiveInt = 1
    """Answers generated per held-out prompt."""
