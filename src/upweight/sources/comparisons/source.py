"""The sources of compared answers."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from pydantic.dataclasses import dataclass

from upweight.data.records import Example
from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.settings.train import TrainSettings
from upweight.sources.comparisons.rankings import pairs_of, rankings_of, require_rankings
from upweight.sources.source import CHECKED, POLICY_KEYS, Selection, Source, schedule_for

if TYPE_CHECKING:
    from upweight.models.policy import Policy
    from upweight.models.storage.source import ModelSource
    from upweight.rewards.total import Rewards
    from upweight.runtime.cache import Cache
    from upweight.sources.offline import Rows
    from upweight.training.loader import Loader


class Preferences(Source):
    """What pairs, rankings and labels share."""

    compares_answers = True

    @abstractmethod
    def rows(self, settings: TrainSettings, splits: Splits, policy: Policy) -> Rows: ...

    def val_metrics(self, settings: TrainSettings) -> list[str]:
        return ["preference_loss", "accuracy", "perplexity", "agreement"]

    def open(
        self,
        settings: TrainSettings,
        model: ModelSource,
        splits: Splits,
        rewards: Rewards,
        cache: Cache,
    ) -> Loader:
        from upweight.sources.offline import OfflineLoader
        from upweight.training.loading import load_learner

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
                f"sft_index is {index!r} in a ranking of {len(row)} answers. It counts them from 0."
            )
        return places.index(place) if (place := row[int(index)]) in places else 0
