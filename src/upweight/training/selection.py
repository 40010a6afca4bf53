"""The validation metrics that can choose a run's best model."""

import difflib
import math
from collections.abc import Mapping, Sequence

from upweight.data.records import Example
from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.evaluation.agreement import CHANCE, Place, RatedPairs
from upweight.evaluation.intervals import TAIL
from upweight.evaluation.overlap import BLEU_WEIGHTS, ROUGE_NAMES
from upweight.rewards.total import by_unique_name
from upweight.settings.rewards import RewardSpec
from upweight.settings.train import TrainSettings

AGREEMENT = "agreement"

_LUCKY_RUNS = 0.04
"""The share of runs on meaningless ratings in which some checkpoint may pass for learning."""
_OF_GENERATED_ANSWERS = [
    *("length", "tokens", "stop_rate", "repetition"),
    *("distinct_1", "distinct_2", "distinct_3"),
]
_OF_METRICS = {"rouge": [*ROUGE_NAMES.values()], "sentence_bleu": [*BLEU_WEIGHTS]}
_LOWER_IS_BETTER = ("loss", "nll", "perplexity", "repetition", "num_fail")


def require_selectable(settings: TrainSettings, splits: Splits, own: Sequence[str]) -> None:
    """`own` are the metrics that the method measures on held-out answers."""
    if not splits.val:
        return
    has_answers = _has_answers(splits.val)
    choices = _choices(settings, own, has_answers)
    # Training data without answers is a worse fault, which the method reports.
    is_measured = has_answers or settings.trains_on_reward or settings.teacher
    unmeasured = _has_answers(splits.train) and not is_measured
    if settings.select is None and unmeasured:
        raise UserError(
            "The validation data has only prompts, and there is no --reward to choose the best "
            "model by. Give one, or answers in --val. --val none keeps the last model."
        )
    if settings.select and settings.select not in choices:
        close = difflib.get_close_matches(settings.select, choices, n=1)
        raise UserError(
            f"This run measures no {settings.select!r} to choose the best model by. "
            + (f"Did you mean {close[0]!r}? " if close else "")
            + f"--select takes: {', '.join(choices) or 'nothing, without answers or a --reward'}."
        )


def tail_for(steps: int, eval_every: int) -> float:
    """Each validation is one more chance to be lucky, so each must be that much stricter."""
    return min(_LUCKY_RUNS / math.ceil(max(steps, 1) / max(eval_every, 1)), TAIL)


def agreement_scores(
    pairs: RatedPairs, log_ratios: Mapping[Place, float], tail: float
) -> tuple[float, float]:
    """A checkpoint's score, and what a later one must score to take its place.

    One that chance could explain never wins. A later one wins unless it is clearly worse, since
    agreement reaches 100% long before the model's own answers change.
    """
    if pairs.agreement(log_ratios, tail).low <= CHANCE:
        return -math.inf, -math.inf
    found = pairs.agreement(log_ratios)
    return found.mean, found.low


def lower_is_better(name: str, rewards: Sequence[RewardSpec]) -> bool:
    """True of losses, and of a reward whose weight makes it a penalty."""
    if spec := by_unique_name(rewards).get(name.partition("reward/")[2]):
        return spec.weight < 0
    return name.endswith(_LOWER_IS_BETTER)


def _has_answers(examples: Sequence[Example]) -> bool:
    return any(example.completions for example in examples)


def _choices(settings: TrainSettings, own: Sequence[str], has_answers: bool) -> list[str]:
    choices = ["reward"] if settings.trains_on_reward else []
    choices += [f"reward/{name}" for name in by_unique_name(settings.reward)]
    choices += own[:1] if settings.teacher and not has_answers else []
    if has_answers:
        choices += own
        for metric in settings.metrics:
            choices += _OF_METRICS.get(metric, [metric])
    if settings.scores_answers:
        choices += _OF_GENERATED_ANSWERS
        choices += ["coverage", "density"] if settings.knowledge_column else []
    return choices
