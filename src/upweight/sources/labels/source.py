"""The source of answers that are simply good or bad."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from upweight.data.records import Example
from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.settings.train import TrainSettings
from upweight.sources.source import (
    POLICY_KEYS,
    Selection,
    Source,
    require_answers,
    schedule_for,
)

if TYPE_CHECKING:
    from upweight.models.storage.source import ModelSource
    from upweight.rewards.total import Rewards
    from upweight.runtime.cache import Cache
    from upweight.training.loader import Loader


@dataclass(frozen=True)
class Labels(Source):
    """Single answers, labelled by whether they were chosen or by their scores."""

    compares_answers = True

    def takes(self, rounds: bool) -> set[str]:
        return POLICY_KEYS | {"reference", "desirable_above"}

    def items(self, settings: TrainSettings, splits: Splits) -> list[Selection]:
        return list(labels_of(splits.train, threshold_of(settings.desirable_above, splits)))

    def val_metrics(self, settings: TrainSettings) -> list[str]:
        return ["preference_loss", "accuracy", "perplexity"]

    def has_ratios(self, settings: TrainSettings) -> bool:
        return True

    def check(self, settings: TrainSettings, splits: Splits) -> None:
        require_answers(settings, splits)
        labels = labels_of(splits.train, threshold_of(settings.desirable_above, splits))
        if len(set(labels.values())) < 2:
            raise UserError(
                f"{settings.method} needs both desirable and undesirable answers. Give thumbs, "
                "scores or pairs in the data, or set --desirable-above between its scores."
            )

    def open(
        self,
        settings: TrainSettings,
        model: ModelSource,
        splits: Splits,
        rewards: Rewards,
        cache: Cache,
    ) -> Loader:
        from upweight.sources.labels.loader import LabelLoader
        from upweight.training.learner import PolicyLearner

        learner = PolicyLearner.load(model, settings, splits, cache)
        threshold = threshold_of(settings.desirable_above, splits)
        return LabelLoader(learner, schedule_for(settings), splits, cache, threshold)


def threshold_of(given: float | None, splits: Splits) -> float | None:
    """The score above which an answer is desirable. None where pairs say so themselves."""
    answers = [one for example in splits.train for one in example.completions]
    if given is not None or any(one.rejected for one in answers):
        return given
    return fmean([one.reward for one in answers if one.reward is not None] or [0.0])


def labels_of(examples: Sequence[Example], threshold: float | None) -> dict[Selection, bool]:
    """Whether each answer is desirable. Where scores decide, one without a score has no label."""
    return {
        Selection(index, (place,)): not one.rejected
        if threshold is None
        else (one.reward or 0.0) > threshold
        for index, example in enumerate(examples)
        for place, one in enumerate(example.completions)
        if threshold is None or one.reward is not None
    }
