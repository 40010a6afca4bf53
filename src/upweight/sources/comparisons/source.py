"""The sources of preferences: pairs, rankings, and answers labelled as good or bad."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

from pydantic.dataclasses import dataclass

from upweight.data.records import Example
from upweight.data.scale import ordinary_range
from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.runtime.terminal import counted
from upweight.settings.train import TrainSettings
from upweight.sources.comparisons.rankings import pairs_of, rankings_of, require_rankings
from upweight.sources.source import (
    CHECKED,
    POLICY_KEYS,
    RunInputs,
    Selection,
    Source,
    require_answers,
    schedule_for,
    single_answers,
    warn_of_unscored,
    warn_of_wild_rewards,
)

if TYPE_CHECKING:
    from upweight.models.policy import Policy
    from upweight.sources.offline import Rows
    from upweight.training.loader import Loader

log = logging.getLogger(__name__)


class Preferences(Source):
    """What pairs, rankings and labels share."""

    compares_answers = True

    @abstractmethod
    def rows(self, settings: TrainSettings, splits: Splits, policy: Policy) -> Rows: ...

    def val_metrics(self, settings: TrainSettings) -> list[str]:
        return ["preference_loss", "accuracy", "perplexity", "agreement"]

    def open(self, given: RunInputs) -> Loader:
        from upweight.sources.offline import OfflineLoader
        from upweight.training.loading import load_learner

        settings, model, splits, _, cache = given
        learner = load_learner(model, settings, splits, cache)
        rows, schedule = self.rows(settings, splits, learner.policy), schedule_for(settings)
        return OfflineLoader(learner, schedule, rows, cache if self.has_ratios(settings) else None)


@dataclass(frozen=True, config=CHECKED)
class Pairs(Preferences):
    """A chosen and a rejected answer: each ranking's best against each of its others."""

    reference: bool | Literal["optional"] = True
    """Whether the batch has the reference's log-probs. optional: unless --reference-free."""
    per_token: bool = False
    """Whether the loss compares means over tokens, as held-out accuracy then does, or sums."""

    def comparisons(self, examples: Sequence[Example]) -> list[Selection]:
        return pairs_of(rankings_of(examples))

    def labelled_rank(self, example: Example, places: Sequence[int]) -> int:
        """The answer that the batch labels as good."""
        return 0

    def takes(self, rounds: bool) -> set[str]:
        optional = {"reference_free"} if self.reference == "optional" else set()
        return POLICY_KEYS | ({"reference"} if self.reference else set()) | optional

    def items(self, settings: TrainSettings, splits: Splits) -> list[Selection]:
        return self.comparisons(splits.train)

    def has_ratios(self, settings: TrainSettings) -> bool:
        return bool(self.reference) and not settings.reference_free

    def check(self, settings: TrainSettings, splits: Splits) -> None:
        require_rankings(settings, splits)

    def rows(self, settings: TrainSettings, splits: Splits, policy: Policy) -> Rows:
        from upweight.sources.comparisons.rows import ComparedRows

        return ComparedRows(policy, splits, self.per_token, self.comparisons, self.labelled_rank)


@dataclass(frozen=True, config=CHECKED)
class Rankings(Pairs):
    """Whole rankings, best first, with their rewards. The one answer to imitate is labelled."""

    reference: bool = False
    per_token: bool = True

    def comparisons(self, examples: Sequence[Example]) -> list[Selection]:
        return rankings_of(examples)

    def check(self, settings: TrainSettings, splits: Splits) -> None:
        require_rankings(settings, splits)
        examples = [*splits.train, *splits.val, *splits.test]
        for example, places in rankings_of(examples):
            self.labelled_rank(examples[example], places)

    def labelled_rank(self, example: Example, places: Sequence[int]) -> int:
        """Where the answer that its row names in sft_index stands in the ranking, or else 0."""
        best = example.completions[places[0]]
        if best.ranking is None or not (index := best.columns.get("sft_index")):
            return 0
        row = [
            place for place, one in enumerate(example.completions) if one.ranking == best.ranking
        ]
        if index not in range(len(row)):
            raise UserError(
                f"sft_index is {index!r} in a ranking of {counted(len(row), 'answer')}. "
                "It counts them from 0."
            )
        return places.index(place) if (place := row[int(index)]) in places else 0


@dataclass(frozen=True, config=CHECKED)
class Labels(Preferences):
    """Single answers, labelled by whether they were chosen or by their scores."""

    top_lr = 5e-4
    """Any faster, and all answers fall so far that the desirable ones lose their gradient."""

    def takes(self, rounds: bool) -> set[str]:
        return POLICY_KEYS | {"reference", "desirable_above"}

    def fitted(self, settings: TrainSettings, splits: Splits) -> dict[str, Any]:
        """Both kinds weigh the same in all, or the model would only push the commoner one."""
        labels = _labels(splits, "train", settings.desirable_above)[0].values()
        good, bad = sum(labels), len(labels) - sum(labels)
        if good == bad or settings.model_fields_set & {"desirable_weight", "undesirable_weight"}:
            return {}
        rarer = "desirable_weight" if good < bad else "undesirable_weight"
        return {rarer: round(max(good, bad) / min(good, bad), 2)}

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
        log.info(f"Counting as desirable the {good:,} of {counted(len(labels), 'answer')} {rule}.")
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
        return {one: not answer.rejected for one, answer in answers.items()}, "marked as good"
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
    return labels, f"with a score above {above:.4g}"
