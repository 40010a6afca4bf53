"""The source of answers that are simply good or bad."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from upweight.data.scale import ordinary_range
from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.settings.train import TrainSettings
from upweight.sources.comparisons.source import Preferences
from upweight.sources.source import (
    POLICY_KEYS,
    Selection,
    require_answers,
    single_answers,
    warn_of_unscored,
    warn_of_wild_rewards,
)

if TYPE_CHECKING:
    from upweight.models.policy import Policy
    from upweight.sources.offline import Rows

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Labels(Preferences):
    """Single answers, labelled by whether they were chosen or by their scores."""

    def takes(self, rounds: bool) -> set[str]:
        return POLICY_KEYS | {"reference", "desirable_above"}

    def items(self, settings: TrainSettings, splits: Splits) -> list[Selection]:
        return single_answers(splits.train)

    def has_ratios(self, settings: TrainSettings) -> bool:
        return True

    def check(self, settings: TrainSettings, splits: Splits) -> None:
        require_answers(settings, splits)
        warn_of_wild_rewards(splits, "They count as good or bad, and do not move the threshold.")
        labels, rule = _labels(splits, "train", settings.desirable_above)
        if len(set(labels.values())) < 2:
            raise UserError(
                f"{settings.method} needs both desirable and undesirable answers. Give thumbs, "
                "scores or pairs in the data, or set --desirable-above between its scores."
            )
        good = sum(labels.values())
        log.info(f"{good:,} of {len(labels):,} answers {rule}, and count as desirable.")
        warn_of_unscored(splits.train, len(labels))

    def rows(self, settings: TrainSettings, splits: Splits, policy: Policy) -> Rows:
        from upweight.sources.comparisons.rows import LabelledRows

        above = settings.desirable_above
        labels = {split: _labels(splits, split, above)[0] for split in splits.by_name}
        return LabelledRows(policy, splits, labels)


def _labels(splits: Splits, split: str, above: float | None) -> tuple[dict[Selection, bool], str]:
    """Whether each answer that has a reward is desirable, and by what rule.

    Without a threshold, the data's own marks decide, or else the training answers' mean.
    """
    examples = splits.by_name[split]
    answers = {
        one: examples[one.example].completions[one.places[0]] for one in single_answers(examples)
    }
    if above is None and any(answer.rejected for answer in answers.values()):
        return {one: not answer.rejected for one, answer in answers.items()}, "are marked as good"
    if above is None:
        train = [one for example in splits.train for one in example.completions]
        # If the training answers are only marked, this split's own scores set the threshold.
        rewards = [
            one.reward for one in (answers.values() if any(o.rejected for o in train) else train)
        ]
        scores = [reward for reward in rewards if reward is not None] or [0.0]
        low, high = ordinary_range(scores)  # An outlier would put all the others on one side.
        above = fmean(score for score in scores if low <= score <= high)
    labels = {one: (answer.reward or 0.0) > above for one, answer in answers.items()}
    return labels, f"score above {above:.4g}"
