"""What a run measures on held-out data: to choose its best model, and to judge that model."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from upweight.data.records import Example
from upweight.data.splits import HeldOut, Splits
from upweight.errors import UserError
from upweight.evaluation.agreement import CHANCE
from upweight.evaluation.labels import in_a_sentence, number
from upweight.evaluation.measures import measure
from upweight.evaluation.records import Output
from upweight.losses.records import LossFunction
from upweight.sampling.generator import LocalGenerator
from upweight.training.agreement import RatedAnswers
from upweight.training.evaluator import Draft, Evaluator, perplexity
from upweight.training.learner import PolicyLearner
from upweight.training.loader import HeldOutMetrics, Loader
from upweight.training.loop import Validation
from upweight.training.selection import (
    AGREEMENT,
    GOOD_MODEL,
    agreement_scores,
    lower_is_better,
    tail_for,
)

_SHOWN_ANSWERS = 16
_JUDGED_ANSWERS = 32
"""Where ratings are the only evidence, enough for a blind comparison to show a clear win."""

log = logging.getLogger(__name__)


@dataclass
class Validator:
    """Measures the model in training on held-out prompts."""

    loader: Loader
    loss: LossFunction
    splits: Splits
    choices: Sequence[str]
    """The first of these that validation gives chooses the best model."""
    evaluator: Evaluator | None
    """None for a reward model, which writes no answers."""
    own_metric: str
    """The source's loss on held-out answers, whatever its name."""
    rated: Mapping[HeldOut, RatedAnswers]
    """For the splits that hold answers of different ratings."""
    by_ratings: bool
    """Whether ratings are the only evidence."""
    select: str = field(init=False)
    _choosing: RatedAnswers | None = field(default=None, init=False)
    _at_start: list[Draft] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.select = self.choices[0]

    def prepare(self) -> None:
        """Warn if agreement cannot choose well, once the number of validations is known."""
        pairs = self.rated["val"].pairs if "val" in self.rated else None
        are_enough = pairs and pairs.ignoring_length().could_beat_chance(self._tail, GOOD_MODEL)
        if self.select != AGREEMENT or not pairs or pairs.could_beat_chance(self._tail):
            return
        if are_enough:  # Length may be the very thing to teach, as with concise answers.
            self._choosing = self.rated["val"].ignoring_length()
            log.warning(
                "Length alone explains the validation ratings, so the model is chosen without "
                "correcting for it. It may learn nothing but to write longer or shorter answers."
            )
        else:
            log.warning(
                "The validation ratings are too few to tell learning from chance, so the starting "
                "model will be kept. Give more of them, or another --select."
            )

    def validate(self, step: int) -> Validation:
        metrics, learner = dict(self.loader.measure("val", self.loss).metrics), self.loader.learner
        outputs: list[Output] = []
        if self.evaluator and isinstance(learner, PolicyLearner):
            if self._scores_answers:
                outputs = self._outputs(self.evaluator, learner, step)
                metrics |= measure(outputs, self.evaluator.settings.metrics)
            if self.select not in metrics and self.select != AGREEMENT:
                self.select = self.choices[-1]
            if self.select == "perplexity":
                metrics |= perplexity(learner.policy, self.splits.val)
        if self.select == AGREEMENT and "val" in self.rated:
            return replace(self._by_agreement(step, metrics), answers=outputs)
        if step == 0 and self.select not in metrics:
            raise UserError(
                f"The validation data gives no {self.select!r} to choose the best model by. "
                f"--select takes: {', '.join(metrics) or 'nothing here'}. "
                "--val none keeps the last model."
            )
        name = self.select or ""
        value = metrics.get(name)
        is_loss = name == self.own_metric or lower_is_better(
            name, self.evaluator.settings.reward if self.evaluator else ()
        )
        shown = f"{in_a_sentence(name)} {number(value, name)}" + " (lower is better)" * is_loss
        log.info("Update %d: validation %s.", step, shown)
        if value is None or math.isnan(value):
            return Validation(metrics, -math.inf, outputs)
        return Validation(metrics, -value if is_loss else value, outputs)

    def test(self, with_kl: bool) -> tuple[HeldOutMetrics, list[Draft]]:
        """On the test prompts or, where there are none, on the validation prompts."""
        measured, learner = self.loader.measure(self._final, self.loss), self.loader.learner
        if not (self.evaluator and isinstance(learner, PolicyLearner)):
            return measured, []
        measured.metrics.update(perplexity(learner.policy, self.splits.held_out[self._final]))
        reference = learner.reference.active if with_kl else None
        return measured, self.evaluator.drafts(learner.generator, self._answered, reference)

    def agreement(self, is_trained: bool) -> HeldOutMetrics:
        if not self.rated_split:
            return HeldOutMetrics()
        rated = self.rated[self.rated_split]
        found = rated.pairs.agreement(rated.log_ratios() if is_trained else {})
        metrics = {AGREEMENT: found.mean, "longer_wins": rated.pairs.longer_wins()}
        return HeldOutMetrics(metrics, {AGREEMENT: found})

    def gold(self) -> list[Output]:
        return self.evaluator.gold(self._answered) if self.evaluator else []

    @property
    def rated_split(self) -> HeldOut | None:
        """Where the verdict's agreement is measured."""
        if "test" in self.rated:
            return "test"
        return "val" if "val" in self.rated else None

    def _outputs(self, evaluator: Evaluator, learner: PolicyLearner, step: int) -> list[Output]:
        def at_start() -> list[Draft]:
            if not self._at_start:  # The run has resumed.
                with learner.reference.active() as reference:
                    self._at_start = evaluator.drafts(LocalGenerator(reference), self.splits.val)
            return self._at_start

        drafts = evaluator.drafts(learner.generator, self.splits.val)
        if step == 0:
            self._at_start = drafts
        return evaluator.validated(drafts, at_start if step else None)

    def _by_agreement(self, step: int, metrics: Mapping[str, float]) -> Validation:
        if step == 0:
            return Validation({**metrics, AGREEMENT: CHANCE}, CHANCE)
        rated = self._choosing or self.rated["val"]
        log_ratios = rated.log_ratios()
        found = rated.pairs.agreement(log_ratios)
        score, to_beat = agreement_scores(rated.pairs, log_ratios, self._tail)
        log.info(
            f"Update {step}: agrees with the validation ratings {found.mean:.0%} of the time, "
            f"which {'is more than chance' if score > CHANCE else 'chance could explain'}."
        )
        return Validation({**metrics, AGREEMENT: found.mean}, score, to_beat=to_beat)

    @property
    def _tail(self) -> float:
        return tail_for(self.loader.schedule.total_steps, self.loader.schedule.eval_every)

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
        count = _JUDGED_ANSWERS if self.by_ratings else _SHOWN_ANSWERS
        return self.splits.held_out[self._final][:count]
