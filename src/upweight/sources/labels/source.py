"""The source of answers that are simply good or bad."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from upweight.data.scale import ordinary_range
from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.settings.train import TrainSettings
from upweight.sources.source import (
    POLICY_KEYS,
    Selection,
    Source,
    require_answers,
    schedule_for,
    single_answers,
    warn_of_wild_rewards,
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
        return single_answers(splits.train, scored=True)

    def val_metrics(self, settings: TrainSettings) -> list[str]:
        return ["preference_loss", "accuracy", "perplexity", "agreement"]

    def has_ratios(self, settings: TrainSettings) -> bool:
        return True

    def check(self, settings: TrainSettings, splits: Splits) -> None:
        require_answers(settings, splits)
        warn_of_wild_rewards(splits, "They count as good or bad, and do not move the threshold.")
        labels, _ = labels_of(splits, "train", settings.desirable_above)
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
        return LabelLoader(learner, schedule_for(settings), splits, cache, settings.desirable_above)


def labels_of(splits: Splits, split: str, above: float | None) -> tuple[dict[Selection, bool], str]:
    """Whether each answer that has a reward is desirable, and by what rule.

    Without a threshold, the data's own marks decide, or else the training answers' mean.
    """
    examples = splits.by_name[split]
    answers = {
        one: examples[one.example].completions[one.places[0]]
        for one in single_answers(examples, scored=True)
    }
    if above is None and any(answer.rejected for answer in answers.values()):
        return {one: not answer.rejected for one, answer in answers.items()}, "are marked as good"
    if above is None:
        train = [one for example in splits.train for one in example.completions]
        # Rewards that only stand for marks are on no scale that held-out scores share.
        rewards = [
            one.reward for one in (answers.values() if any(o.rejected for o in train) else train)
        ]
        scores = [reward for reward in rewards if reward is not None] or [0.0]
        low, high = ordinary_range(scores)  # A wild one would put all others on one side.
        above = fmean(score for score in scores if low <= score <= high)
    labels = {one: (answer.reward or 0.0) > above for one, answer in answers.items()}
    return labels, f"score above {above:.4g}"
