"""What every source tells the rest of the program."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import ConfigDict

from upweight.data.records import Completion, Example
from upweight.data.scale import wild_rewards
from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.runtime.terminal import counted
from upweight.settings.base import Rules, Settings
from upweight.settings.decoding import DecodingSettings, MetricSettings
from upweight.settings.episodes import EpisodeSettings
from upweight.settings.rewards import RewardSettings
from upweight.settings.run import BudgetSettings
from upweight.settings.serving import GeneratorSettings
from upweight.settings.sources import KeepSettings
from upweight.settings.train import TrainSettings
from upweight.training.schedule import Schedule

if TYPE_CHECKING:
    from upweight.models.storage.source import ModelSource
    from upweight.rewards.total import Rewards
    from upweight.runtime.cache import Cache
    from upweight.training.loader import Loader


def keys_of(*groups: type[Settings]) -> set[str]:
    return {key for group in groups for key in group.model_fields}


POLICY_KEYS = {
    *keys_of(DecodingSettings, EpisodeSettings, MetricSettings, GeneratorSettings, RewardSettings),
    *keys_of(KeepSettings),
    *("prompt_template", "chat", "chat_template", "chat_template_kwargs", "chat_template_date"),
    *("turns", "max_image_size", "eval_temperature", "eval_samples", "router_aux_loss_coef"),
} - {"seed", "cache_dir"}
"""The settings that a policy takes, and a reward model does not."""

CHECKED = ConfigDict(strict=True, extra="forbid")
"""For sources that users build, so that a misspelt argument is an error."""

log = logging.getLogger(__name__)


class Selection(NamedTuple):
    """Some of an example's completions, best first if they were compared."""

    example: int
    places: tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    """What a run will train on, as far as can be told before a model loads."""

    items: Sequence[Selection]
    """What --batch-size counts. One without places is a prompt, whose answers will be sampled."""
    updates: int
    batch_size: int
    samples: int = 1
    """The completions that are sampled for each item without places."""
    may_shrink: bool = False
    """Whether the share of answers with a positive advantage will scale the updates down."""
    fits_baseline: bool = False


class RunInputs(NamedTuple):
    """What a source builds its loader from."""

    settings: TrainSettings
    model: ModelSource
    splits: Splits
    rewards: Rewards
    cache: Cache


class Source(ABC):
    """Describes a kind of training data: its settings, checks and size, and how to load it."""

    compares_answers = False
    """If so, held-out answers alone give a verdict, and test prompts are always held out."""
    trains_scorer = False
    """Whether the model is a reward model, and no policy."""
    top_lr = 1e-3
    """For a short LoRA run of a small model, as in the study."""

    @abstractmethod
    def takes(self, rounds: bool) -> set[str]:
        """Its settings, apart from those that every source takes."""

    @abstractmethod
    def items(self, settings: TrainSettings, splits: Splits) -> Sequence[Selection]:
        """What --batch-size counts, in the training data."""

    @abstractmethod
    def val_metrics(self, settings: TrainSettings) -> list[str]:
        """What can be measured on held-out answers, its own loss first."""

    @abstractmethod
    def has_ratios(self, settings: TrainSettings) -> bool:
        """Whether log-probs are compared with earlier ones, which dropout would disturb."""

    @abstractmethod
    def open(self, given: RunInputs) -> Loader:
        """Load the models, and build the run's loader."""

    def follows_ratings(self) -> bool:
        """If so, agreement with held-out ratings chooses the model where no reward can."""
        return self.compares_answers and not self.trains_scorer

    def imitates(self) -> bool:
        """Whether it mainly imitates answers, which on little data takes more passes."""
        return False

    def cleaned(self, splits: Splits) -> Splits:
        """The data as it is trained on. The same splits must always give the same."""
        return splits

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    def fitted(self, settings: TrainSettings, splits: Splits) -> dict[str, Any]:
        """Values for open settings of its losses, from the data."""
        return {}

    def rules(self, settings: TrainSettings) -> Rules:
        return []

    def check(self, settings: TrainSettings, splits: Splits) -> None:
        """Refuse data that cannot work, before any model loads."""
        return

    def workload(self, settings: TrainSettings, splits: Splits) -> Workload:
        items = self.items(settings, splits)
        updates = schedule_for(settings).plan(len(items), settings.rollout_epochs or 1)
        return Workload(items, updates, min(settings.batch_size, len(items)), settings.samples or 1)


def schedule_for(settings: TrainSettings) -> Schedule:
    return Schedule(settings.part(BudgetSettings), settings.seed, fewest_steps=settings.rounds or 1)


def warn_of_wild_rewards(splits: Splits, consequence: str) -> None:
    rewards = [one.reward for example in splits.train for one in example.completions]
    if wild := wild_rewards([reward for reward in rewards if reward is not None]):
        log.warning("%s %s", wild, consequence)


def require_answers(settings: TrainSettings, splits: Splits) -> None:
    if not any(example.completions for example in splits.train):
        raise UserError(
            f"{settings.method} learns from answers, and {settings.data} has no column of them. "
            "Name it with --completion-column, or leave --method out and give a --reward."
        )


def single_answers(
    examples: Sequence[Example],
    keep: Callable[[Completion], bool] = lambda one: one.reward is not None,
) -> list[Selection]:
    """Each answer by itself: by default, each that has a reward."""
    return [
        Selection(index, (place,))
        for index, example in enumerate(examples)
        for place, one in enumerate(example.completions)
        if keep(one)
    ]


def warn_of_unscored(examples: Sequence[Example], used: int) -> None:
    if unscored := sum(len(example.completions) for example in examples) - used:
        log.warning("Left out %s without a reward.", counted(unscored, "answer"))
