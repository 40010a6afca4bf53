"""The source of denoised ratings."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from upweight.data.denoising import denoised
from upweight.data.records import Completion
from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.runtime.terminal import counted
from upweight.settings.train import TrainSettings
from upweight.sources.source import (
    POLICY_KEYS,
    RunInputs,
    Selection,
    Source,
    require_answers,
    schedule_for,
    single_answers,
    warn_of_unscored,
)

if TYPE_CHECKING:
    from upweight.training.loader import Loader

log = logging.getLogger(__name__)


class Ratings(Source):
    """Its batches have `labels`: true for an answer rated above the middle of the scale."""

    def takes(self, rounds: bool) -> set[str]:
        return set(POLICY_KEYS)

    def imitates(self) -> bool:
        return True

    def follows_ratings(self) -> bool:
        return True

    def has_ratios(self, settings: TrainSettings) -> bool:
        return False

    def val_metrics(self, settings: TrainSettings) -> list[str]:
        return ["loss", "perplexity", "agreement"]

    def cleaned(self, splits: Splits) -> Splits:
        """Validation ratings help to judge the others, and stay as they are."""
        return replace(splits, train=denoised([*splits.train, *splits.val])[: len(splits.train)])

    def items(self, settings: TrainSettings, splits: Splits) -> list[Selection]:
        return single_answers(splits.train, is_labelled)

    def check(self, settings: TrainSettings, splits: Splits) -> None:
        require_answers(settings, splits)
        answers = [one for example in splits.train for one in example.completions]
        used = list(filter(is_labelled, answers))
        if not 0 < (good := sum(one.is_good for one in used)) < len(used):
            raise UserError(
                f"{settings.method} needs well and badly rated answers, and {settings.data} lacks "
                "one kind. Name the ratings with --reward-column, or leave --method out."
            )
        doubted = sum(one.is_doubted for one in answers)
        warn_of_unscored(splits.train, len(used) + doubted)
        log.info(f"Imitating {counted(good, 'good answer')}, against {len(used) - good:,} bad.")
        if doubted:
            log.info("Left out %s that like answers contradict.", counted(doubted, "rating"))

    def open(self, given: RunInputs) -> Loader:
        from upweight.sources.offline import OfflineLoader
        from upweight.sources.ratings.rows import RatedRows
        from upweight.training.loading import load_learner

        settings, model, splits, _, cache = given
        learner = load_learner(model, settings, splits, cache)
        items = {name: single_answers(part, is_labelled) for name, part in splits.by_name.items()}
        rows = RatedRows(learner.policy.codec, splits, items)
        return OfflineLoader(learner, schedule_for(settings), rows, None)


def is_labelled(answer: Completion) -> bool:
    return answer.reward is not None and not answer.is_doubted
