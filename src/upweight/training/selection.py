"""The validation figures that can choose a run's best model."""

import difflib
from collections.abc import Sequence

from upweight.data.records import Example
from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.evaluation.overlap import BLEU_WEIGHTS, ROUGE_NAMES
from upweight.rewards.total import by_unique_name
from upweight.settings.train import TrainSettings

_OF_LOGGED_ANSWERS = {
    "offline": ["weighted_nll", "perplexity"],
    "a_reg": ["regression_loss", "perplexity"],
    "preference": ["preference_loss", "accuracy", "perplexity"],
    "reward_model": ["reward_loss", "accuracy"],
    "online": ["perplexity"],
}
_OF_GENERATED_ANSWERS = [
    *("length", "tokens", "stop_rate", "repetition"),
    *("distinct_1", "distinct_2", "distinct_3"),
]
_OF_METRICS = {"rouge": [*ROUGE_NAMES.values()], "sentence_bleu": [*BLEU_WEIGHTS]}
_LOWER_IS_BETTER = {
    *("weighted_nll", "regression_loss", "preference_loss", "reward_loss"),
    *("perplexity", "repetition", "num_fail"),
}


def require_selectable(settings: TrainSettings, splits: Splits) -> None:
    if not splits.val:
        return
    has_answers = _has_answers(splits.val)
    choices = _choices(settings, has_answers)
    # Training data without answers is a worse fault, which the method reports.
    unmeasured = _has_answers(splits.train) and not (has_answers or settings.trains_on_reward)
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


def lower_is_better(name: str | None, settings: TrainSettings) -> bool:
    """True of losses, and of a reward whose weight makes it a penalty."""
    rewards = by_unique_name(settings.reward).items()
    return name in _LOWER_IS_BETTER | {f"reward/{key}" for key, spec in rewards if spec.weight < 0}


def _has_answers(examples: Sequence[Example]) -> bool:
    return any(example.completions for example in examples)


def _choices(settings: TrainSettings, has_answers: bool) -> list[str]:
    choices = ["reward"] if settings.trains_on_reward else []
    choices += [f"reward/{name}" for name in by_unique_name(settings.reward)]
    if has_answers:
        kind = "online" if settings.rounds else settings.method
        choices += _OF_LOGGED_ANSWERS.get(kind) or _OF_LOGGED_ANSWERS[settings.family]
        for metric in settings.metrics:
            choices += _OF_METRICS.get(metric, [metric])
    if settings.scores_answers:
        choices += _OF_GENERATED_ANSWERS
        choices += ["coverage", "density"] if settings.knowledge_column else []
    return choices
