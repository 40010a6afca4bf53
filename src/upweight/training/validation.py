"""What a run measures on held-out data: to choose its best model, and to judge that model."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from upweight.data.records import Example
from upweight.data.splits import HeldOut
from upweight.errors import UserError
from upweight.evaluation.labels import number
from upweight.evaluation.metrics import measure
from upweight.evaluation.records import Output
from upweight.methods.base import Measured, Method, PolicyMethod
from upweight.rollout.answers import decoding_for
from upweight.training.evaluator import Evaluator, perplexity
from upweight.training.loop import Validation
from upweight.training.selection import lower_is_better

_SHOWN_ANSWERS = 16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Portrait:
    """A model as the verdict sees it."""

    measured: Measured
    outputs: list[Output] = field(default_factory=list)


class Evidence:
    def __init__(self, method: Method[Any]) -> None:
        job, settings = method.job, method.settings
        self._method = method
        self._splits = job.splits
        self._scores_answers = settings.scores_answers
        self._final: HeldOut = "test" if job.splits.test else "val"
        self.select = settings.select or ("reward" if job.rewards.trained else method.selects_on)
        self._policy_method = method if isinstance(method, PolicyMethod) else None
        self.evaluator = None
        if self._policy_method:
            temperature, samples = settings.eval_temperature, settings.eval_samples
            decoding = decoding_for(self._policy_method.policy, settings, temperature, samples)
            self.evaluator = Evaluator(settings, decoding, job.rewards, job.cache)

    def validate(self, step: int) -> Validation:
        figures = dict(self._method.measure("val").figures)
        if self._policy_method and self.evaluator:
            policy, examples = self._policy_method.policy, self._splits.val
            if self._scores_answers:
                outputs = self.evaluator.outputs(policy, examples)
                figures |= measure(outputs, self._method.settings.metrics)
            if self.select in ("weighted_nll", "regression_loss") and self.select not in figures:
                self.select = "perplexity"  # No validation answer has a weight that counts.
            if self.select == "perplexity":
                figures |= perplexity(policy, examples)
        if step == 0:
            self._require_selectable(figures)
        value = figures.get(self.select or "")
        log.info("Update %d: validation %s %s.", step, self.select, number(value))
        if value is None or math.isnan(value):
            return Validation(figures, -math.inf)
        is_loss = lower_is_better(self.select, self._method.settings)
        return Validation(figures, -value if is_loss else value)

    def portrait(self, with_kl: bool = False) -> Portrait:
        """On the test prompts or, where there are none, on the validation prompts."""
        measured = self._method.measure(self._final)
        if not (self._policy_method and self.evaluator):
            return Portrait(measured)
        policy, reference = self._policy_method.policy, self._policy_method.reference
        measured.figures.update(perplexity(policy, self._splits.held_out[self._final]))
        outputs = self.evaluator.outputs(
            policy, self._answered, reference.active if with_kl else None
        )
        return Portrait(measured, outputs)

    def gold(self) -> list[Output]:
        return self.evaluator.gold(self._answered) if self.evaluator else []

    @property
    def _answered(self) -> Sequence[Example]:
        """Rewards are never measured on the prompts that chose the model."""
        if self._scores_answers:
            return self._splits.test
        return self._splits.held_out[self._final][:_SHOWN_ANSWERS]

    def _require_selectable(self, figures: dict[str, float]) -> None:
        if self.select not in figures:
            raise UserError(
                f"The validation data gives no {self.select!r} to choose the best model by. "
                f"--select takes: {', '.join(figures) or 'nothing here'}. "
                "--val none keeps the last model."
            )
