"""What a run measures on held-out data: to choose its best model, and to judge that model."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

from upweight.data.records import Example
from upweight.data.splits import HeldOut, Splits
from upweight.errors import UserError
from upweight.evaluation.labels import number
from upweight.evaluation.metrics import measure
from upweight.evaluation.records import Output
from upweight.losses.records import LossFunction
from upweight.training.evaluator import Evaluator, perplexity
from upweight.training.learner import PolicyLearner
from upweight.training.loader import HeldOutMetrics, Loader
from upweight.training.loop import Validation
from upweight.training.selection import lower_is_better

_SHOWN_ANSWERS = 16

log = logging.getLogger(__name__)


@dataclass
class Validator:
    """Measures the model in training on held-out prompts."""

    loader: Loader
    loss: LossFunction
    splits: Splits
    select: str | None
    evaluator: Evaluator | None
    """None for a reward model, which writes no answers."""
    own_metric: str
    """The source's loss on held-out answers, whatever its name."""
    may_lack_it: bool
    """If so, and the validation data does not give it, perplexity chooses the best model."""

    def validate(self, step: int) -> Validation:
        metrics, learner = dict(self.loader.measure("val", self.loss).metrics), self.loader.learner
        outputs: list[Output] = []
        if self.evaluator and isinstance(learner, PolicyLearner):
            if self._scores_answers:
                outputs = self.evaluator.outputs(learner.generator, self.splits.val)
                metrics |= measure(outputs, self.evaluator.settings.metrics)
            if self.may_lack_it and self.select == self.own_metric and self.select not in metrics:
                self.select = "perplexity"
            if self.select == "perplexity":
                metrics |= perplexity(learner.policy, self.splits.val)
        if step == 0 and self.select not in metrics:
            raise UserError(
                f"The validation data gives no {self.select!r} to choose the best model by. "
                f"--select takes: {', '.join(metrics) or 'nothing here'}. "
                "--val none keeps the last model."
            )
        value = metrics.get(self.select or "")
        log.info("Update %d: validation %s %s.", step, self.select, number(value))
        if value is None or math.isnan(value):
            return Validation(metrics, -math.inf, outputs)
        is_loss = self.select == self.own_metric or lower_is_better(
            self.select or "", self.evaluator.settings.reward if self.evaluator else ()
        )
        return Validation(metrics, -value if is_loss else value, outputs)

    def test(self, with_kl: bool) -> tuple[HeldOutMetrics, list[Output]]:
        """On the test prompts or, where there are none, on the validation prompts."""
        measured, learner = self.loader.measure(self._final, self.loss), self.loader.learner
        if not (self.evaluator and isinstance(learner, PolicyLearner)):
            return measured, []
        measured.metrics.update(perplexity(learner.policy, self.splits.held_out[self._final]))
        reference = learner.reference.active if with_kl else None
        return measured, self.evaluator.outputs(learner.generator, self._answered, reference)

    def gold(self) -> list[Output]:
        return self.evaluator.gold(self._answered) if self.evaluator else []

    @property
    def _scores_answers(self) -> bool:
        return bool(
            self.evaluator and (self.evaluator.settings.reward or self.evaluator.settings.metrics)
        )

    @property
    def _final(self) -> HeldOut:
        return "test" if self.splits.test else "val"

    @property
    def _answered(self) -> Sequence[Example]:
        """Rewards are never measured on the prompts that chose the model."""
        if self._scores_answers:
            return self.splits.test
        return self.splits.held_out[self._final][:_SHOWN_ANSWERS]
