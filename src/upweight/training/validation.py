"""Measuring the model on the validation prompts, to choose a run's best checkpoint."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from upweight.data.splits import HeldOut, Splits
from upweight.errors import UserError
from upweight.evaluation.agreement import AGREEMENT, CHANCE
from upweight.evaluation.labels import described, in_a_sentence, number
from upweight.evaluation.measures import Subject, measure
from upweight.evaluation.records import Output
from upweight.losses.records import LossFunction
from upweight.rewards.total import by_unique_name
from upweight.runtime.cache import digest
from upweight.sampling.generator import LocalGenerator
from upweight.settings.train import TrainSettings
from upweight.training.agreement import RatedAnswers
from upweight.training.evaluator import Draft, Evaluator
from upweight.training.learner import PolicyLearner
from upweight.training.loader import Loader
from upweight.training.loop import Validation

log = logging.getLogger(__name__)


@dataclass
class Validator:
    """Takes the cheap measures at each validation, and a costly one only if it selects."""

    settings: TrainSettings
    splits: Splits
    select: Sequence[str]
    """The plan's. The first of these that validation gives chooses the best model."""
    loader: Loader
    loss: LossFunction
    loss_name: str
    """The metric that is the method's loss, which a user's own method may call anything."""
    evaluator: Evaluator | None
    """None for a reward model, which writes no answers."""
    rated: Mapping[HeldOut, RatedAnswers]
    """For the splits that hold answers of different ratings."""
    _at_start: list[Draft] = field(default_factory=list, init=False)

    def validate(self, step: int) -> Validation:
        subject, asked = self._subject(step), self.settings.metrics
        found = measure(Subject(subject.answers, method=subject.method), asked)
        for name in self.select:
            if name not in found.metrics:
                found |= measure(replace(subject, answers=()), asked, only=name)
            if name in (metrics := found.metrics):
                break
        self.select = [name]  # Scores of two different metrics cannot be compared.
        if step == 0 and name not in metrics:
            raise UserError(
                f"The validation data gives no {name!r} to choose the best model by. "
                f"--select takes: {', '.join(metrics) or 'nothing here'}. "
                "--val none keeps the last model."
            )
        if name == AGREEMENT and subject.ratings:
            if step == 0:
                return Validation(metrics, CHANCE, subject.answers)
            score, to_beat = subject.ratings.checkpoint_scores(subject.log_ratios())
            doubt = "is more than chance" if to_beat > CHANCE else "does not yet show learning"
            log.info(
                f"Update {step}: agrees with the validation ratings {metrics[name]:.0%} of the time"
                f", which {doubt}."
            )
            return Validation(metrics, score, subject.answers, to_beat)
        value, is_loss = metrics.get(name), self._lower_is_better(name)
        shown = f"{in_a_sentence(name)} {number(value, name)}" + " (lower is better)" * is_loss
        log.info("Update %d: validation %s.", step, shown)
        if value is None or math.isnan(value):
            return Validation(metrics, -math.inf, subject.answers)
        sign, values = -1 if is_loss else 1, found.by_prompt.get(name, {})
        by_prompt = {digest(key)[:16]: sign * one for key, one in values.items()}
        return Validation(metrics, sign * value, subject.answers, by_prompt=by_prompt)

    def _subject(self, step: int) -> Subject:
        own, learner = self.loader.measure("val", self.loss), self.loader.learner
        if not (self.evaluator and isinstance(learner, PolicyLearner)):
            return Subject(method=own)
        is_scored, rated = self.settings.scores_answers, self.rated.get("val")
        answers = self._answers(self.evaluator, learner, step) if is_scored else []
        log_ratios = cache(rated.log_ratios) if rated and step else dict
        pairs = rated.pairs if rated else None
        return Subject(answers, learner.policy, self.splits.val, own, pairs, log_ratios)

    def _answers(self, evaluator: Evaluator, learner: PolicyLearner, step: int) -> list[Output]:
        def at_start() -> list[Draft]:
            if not self._at_start:  # The run has resumed.
                with learner.reference.active() as reference:
                    self._at_start = evaluator.drafts(LocalGenerator(reference), self.splits.val)
            return self._at_start

        drafts = evaluator.drafts(learner.generator, self.splits.val)
        if step == 0:
            self._at_start = drafts
        return evaluator.scored(drafts, at_start if step else None)

    def _lower_is_better(self, name: str) -> bool:
        """True of losses, and of a reward whose weight makes it a penalty."""
        if spec := by_unique_name(self.settings.reward).get(name.partition("reward/")[2]):
            return spec.weight < 0
        return name == self.loss_name or described(name).best == "low"
