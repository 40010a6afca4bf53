"""DPO and PRO: learning from answers that were compared."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from upweight.data.records import Example, Group
from upweight.data.splits import HeldOut, Splits
from upweight.errors import UserError
from upweight.losses.preference import dpo_loss, pro_loss
from upweight.losses.records import Loss, summed
from upweight.methods.base import Job, Measured, PolicyMethod
from upweight.methods.rankings import (
    Ranking,
    agreement,
    distinct,
    pairs_of,
    rankings_of,
    require_rankings,
)
from upweight.settings.train import TrainSettings
from upweight.training.method import Update
from upweight.training.order import shuffled_batch


@dataclass
class Comparison:
    ranking: Ranking
    example: Example
    group: Group
    """The prompt and the answers, best first."""
    reference: Tensor | None = None
    """Each answer's summed log-probs under the reference."""


class Preference(PolicyMethod[Comparison]):
    selects_on = "preference_loss"

    @classmethod
    def check(cls, settings: TrainSettings, splits: Splits) -> None:
        require_rankings(settings, splits)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._train = self._compare(job.splits.train, announce=True)
        self._held_out = {name: self._compare(part) for name, part in job.splits.held_out.items()}
        self.plan(len(self._train))

    @abstractmethod
    def rankings(self, examples: Sequence[Example]) -> list[Ranking]: ...

    @abstractmethod
    def comparison_loss(self, comparison: Comparison, sums: Tensor) -> Loss:
        """`sums` are the answers' summed log-probs."""

    @abstractmethod
    def preferences(self, comparison: Comparison, sums: Tensor) -> Tensor:
        """How much the policy likes each answer."""

    def update(self, step: int) -> Update[Comparison]:
        rows = shuffled_batch(len(self._train), self.settings.batch_size, self.settings.seed, step)
        return Update([self._train[row] for row in rows], len(rows))

    def loss(self, items: Sequence[Comparison]) -> Loss:
        scores = self.policy.score([item.group for item in items])
        sums = scores.logprobs.sum(-1).split([len(item.group.completions) for item in items])
        return summed(map(self.comparison_loss, items, sums))

    @torch.no_grad()
    def measure(self, split: HeldOut) -> Measured:
        if not (items := self._held_out[split]):
            return Measured()
        sums = answer_sums(self.policy.logprobs([item.group for item in items]), items)
        measured = agreement(
            self.job.splits.held_out[split],
            [item.ranking for item in items],
            [liking.tolist() for liking in map(self.preferences, items, sums)],
        )
        loss = summed(map(self.comparison_loss, items, sums))
        measured.figures["preference_loss"] = loss.total.item() / len(items)
        return measured

    def _compare(self, examples: Sequence[Example], announce: bool = False) -> list[Comparison]:
        groups = self.tokenized(examples, announce)
        rankings = distinct(
            self.rankings(examples), lambda e, p: groups[e].completions[p], announce
        )
        comparisons = []
        for ranking in rankings:
            group = groups[ranking.example].select(*ranking.places)
            comparisons.append(Comparison(ranking, examples[ranking.example], group))
        return comparisons


class DPO(Preference):
    def rankings(self, examples: Sequence[Example]) -> list[Ranking]:
        return pairs_of(rankings_of(examples))

    def prepare(self, step: int) -> None:
        if self.settings.reference_free:
            return
        drawn = {id(c): c for s in range(step, self.total_steps) for c in self.update(s).items}
        # Apart, so that the reference sees held-out pairs in the batches that `measure` uses.
        for items in (list(drawn.values()), *self._held_out.values()):
            logprobs = self.reference.cached_logprobs([c.group for c in items], self.job.cache)
            for item, sums in zip(items, answer_sums(logprobs, items), strict=True):
                item.reference = sums.to(self.hardware.device)
        self.reference.release()

    def comparison_loss(self, comparison: Comparison, sums: Tensor) -> Loss:
        reference = (None, None) if comparison.reference is None else comparison.reference.split(1)
        return dpo_loss(sums[:1], sums[1:], reference[0], reference[1], self.settings.beta)

    def preferences(self, comparison: Comparison, sums: Tensor) -> Tensor:
        return sums if comparison.reference is None else sums - comparison.reference


class PRO(Preference):
    @classmethod
    def check(cls, settings: TrainSettings, splits: Splits) -> None:
        super().check(settings, splits)
        examples = [*splits.train, *splits.val, *splits.test]
        for ranking in rankings_of(examples):
            _supervised_rank(examples[ranking.example], ranking)

    def rankings(self, examples: Sequence[Example]) -> list[Ranking]:
        return rankings_of(examples)

    def comparison_loss(self, comparison: Comparison, sums: Tensor) -> Loss:
        answers = [comparison.example.completions[place] for place in comparison.ranking.places]
        rewards = [answer.reward for answer in answers]
        # A ranking without scores counts as evenly spaced.
        spaced = torch.linspace(1, 0, len(answers)) if None in rewards else torch.tensor(rewards)
        supervised = _supervised_rank(comparison.example, comparison.ranking)
        lengths = _lengths(comparison, sums)
        return pro_loss(sums, lengths, spaced.to(sums), supervised, self.settings.sft_weight)

    def preferences(self, comparison: Comparison, sums: Tensor) -> Tensor:
        return sums / _lengths(comparison, sums)


def answer_sums(logprobs: Sequence[Tensor], items: Sequence[Comparison]) -> list[Tensor]:
    rows = iter(logprobs)
    return [torch.stack([next(rows).sum() for _ in item.group.completions]) for item in items]


def _supervised_rank(example: Example, ranking: Ranking) -> int:
    """Where the answer that its row names in sft_index stands in the ranking, or else 0."""
    best = example.completions[ranking.places[0]]
    if best.ranking is None or not (index := best.columns.get("sft_index")):
        return 0
    row = [place for place, one in enumerate(example.completions) if one.ranking == best.ranking]
    if index not in range(len(row)):
        raise UserError(
            f"sft_index is {index!r} in a ranking of {len(row)} answers. It counts them from 0."
        )
    return ranking.places.index(place) if (place := row[int(index)]) in ranking.places else 0


def _lengths(comparison: Comparison, like: Tensor) -> Tensor:
    return like.new_tensor([len(answer) for answer in comparison.group.completions])
