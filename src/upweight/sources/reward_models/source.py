"""The source of a reward model's training data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.settings.train import TrainSettings
from upweight.sources.comparisons.rankings import rankings_of, require_rankings
from upweight.sources.source import (
    RunInputs,
    Selection,
    Source,
    require_answers,
    schedule_for,
    single_answers,
    warn_of_wild_rewards,
)

if TYPE_CHECKING:
    from upweight.training.loader import Loader


@dataclass(frozen=True)
class ScoredTexts(Source):
    """Whole texts for a classifier: rankings, or single answers with their scores."""

    compares_answers = True
    trains_scorer = True

    def takes(self, rounds: bool) -> set[str]:
        return {"reward_loss", "reward_templates"}

    def items(self, settings: TrainSettings, splits: Splits) -> list[Selection]:
        if _regresses(settings.reward_loss, splits):
            return single_answers(splits.train)
        return rankings_of(splits.train)

    def val_metrics(self, settings: TrainSettings) -> list[str]:
        return ["reward_loss", "accuracy", "agreement"]

    def has_ratios(self, settings: TrainSettings) -> bool:
        return False

    def check(self, settings: TrainSettings, splits: Splits) -> None:
        require_answers(settings, splits)
        if not _regresses(settings.reward_loss, splits):
            require_rankings(settings, splits)
        elif not self.items(settings, splits):
            raise UserError(
                f"{settings.data} has neither comparisons nor scores to learn from. "
                "Give chosen and rejected columns, or name the scores with --reward-column."
            )
        else:
            warn_of_wild_rewards(splits, "A regression will mostly fit these.")

    def open(self, given: RunInputs) -> Loader:
        from upweight.models.scorer import ScorerSettings, build_scorer
        from upweight.sources.reward_models.learner import ScorerLearner
        from upweight.sources.reward_models.loader import ScoreLoader

        settings, model, splits, _, _ = given
        regression = _regresses(settings.reward_loss, splits)
        scorer = build_scorer(model, settings.part(ScorerSettings), regression)
        if settings.reward_templates:
            scorer.model.config.reward_templates = list(settings.reward_templates)
        learner = ScorerLearner(scorer)
        return ScoreLoader(learner, schedule_for(settings), splits, regression)


def _regresses(reward_loss: str, splits: Splits) -> bool:
    if reward_loss != "auto":
        return reward_loss == "regression"
    return all(one.ranking is None for example in splits.train for one in example.completions)
