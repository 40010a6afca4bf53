"""A reward model's rankings or scored answers, batch by batch."""

import logging

from upweight.data.splits import HeldOut, Splits
from upweight.evaluation.agreement import RatedPairs
from upweight.evaluation.measures import Measured
from upweight.losses.records import LossFunction
from upweight.rewards.encoding import encode_answer, stored_templates
from upweight.sources.comparisons.accuracy import accuracy
from upweight.sources.comparisons.rankings import distinct, rankings_of
from upweight.sources.reward_models.learner import EncodedTexts, ScorerLearner
from upweight.sources.source import Selection, single_answers
from upweight.training.loader import Loader, Update
from upweight.training.rounding import token_error
from upweight.training.schedule import Schedule

log = logging.getLogger(__name__)


class ScoreLoader(Loader):
    """Shuffled passes over texts as the reward will later read them."""

    learner: ScorerLearner

    def __init__(
        self, learner: ScorerLearner, schedule: Schedule, splits: Splits, regression: bool
    ) -> None:
        log.info("The reward model learns %s.", "scores" if regression else "rankings")
        self.learner, self.schedule, self._regression = learner, schedule, regression
        self._examples = splits.by_name
        self._items = {split: self._encoded(split) for split in self._examples}
        schedule.plan(len(self._items["train"]))

    def update(self, step: int) -> Update:
        rows = self.schedule.rows(len(self._items["train"]), step)
        return Update([self._items["train"][row][1] for row in rows], len(rows))

    def measure(self, split: HeldOut, loss: LossFunction) -> Measured:
        if not self._items[split]:
            return Measured()
        selections, items = zip(*self._items[split], strict=True)
        examples, batch = self._examples[split], self.learner.held_out_batch(items)
        errors = token_error(self.learner.hardware.dtype) / 2 * batch.scores.abs()
        measured = accuracy(examples, rankings_of(examples), selections, batch.scores, errors)
        measured.metrics["reward_loss"] = loss(batch).total.item() / len(items)
        pairs = RatedPairs(examples, [[len(one.text) for one in e.completions] for e in examples])
        if pairs.ignoring_length().answers:
            places = [(example, place) for example, own in selections for place in own]
            found = pairs.agreement(dict(zip(places, batch.scores.tolist(), strict=True)))
            measured.intervals["agreement"], measured.metrics["agreement"] = found, found.mean
            measured.metrics.setdefault("longer_wins", pairs.longer_wins())
        return measured

    def _encoded(self, split: str) -> list[tuple[Selection, EncodedTexts]]:
        examples, tokenizer = self._examples[split], self.learner.tokenizer
        reading = tokenizer.model_max_length, stored_templates(self.learner.model.config)
        texts = [[encode_answer(tokenizer, one, *reading) for one in e.answers] for e in examples]

        def item(example: int, places: tuple[int, ...]) -> EncodedTexts:
            target = examples[example].completions[places[0]].reward if self._regression else None
            return EncodedTexts([texts[example][place] for place in places], target)

        if self._regression:
            chosen = single_answers(examples)
        else:
            rankings = rankings_of(examples)
            chosen = distinct(rankings, lambda e, p: texts[e][p]["input_ids"], split == "train")
        return [(one, item(*one)) for one in chosen]
