"""Deciding which validation metric chooses a run's best model."""

import difflib
import logging
from collections.abc import Sequence, Set
from dataclasses import replace

from upweight.data.records import Example
from upweight.data.splits import Splits, has_ratings
from upweight.errors import UserError
from upweight.evaluation.agreement import AGREEMENT, can_show_agreement
from upweight.evaluation.measures import Need, possible
from upweight.evaluation.trained_prompts import ids_of, is_among
from upweight.methods.config import TrainConfig
from upweight.rewards.total import by_unique_name
from upweight.settings.train import TrainSettings

log = logging.getLogger(__name__)


def choose_select(settings: TrainConfig, splits: Splits, earlier: Set[bytes]) -> list[str]:
    """`earlier` are the ids of the prompts that the starting model was trained on."""
    source = settings.definition.source
    by_loss = not (settings.select or settings.trains_on_reward or source.follows_ratings())
    if by_loss and splits.val and not source.items(settings, replace(splits, train=splits.val)):
        log.warning("The validation prompts have no answer to go by, so the last model is kept.")
        return []
    # --refresh-threshold is in the units of the loss.
    is_open = (
        not (settings.select or settings.trains_on_reward) and settings.refresh_threshold is None
    )
    if not (is_open and source.follows_ratings() and splits.val):
        return without_ratings(settings)
    trained = earlier | ids_of(splits.train)
    unseen = [example for example in splits.val if not is_among(example, trained)]
    if has_ratings(splits.train) and can_show_agreement(unseen):
        return [AGREEMENT]
    log.info("Too few validation ratings can be compared to choose by, so the last model is kept.")
    return []


def without_ratings(settings: TrainConfig) -> list[str]:
    """Perplexity is the fallback where the validation answers turn out to give no loss."""
    source = settings.definition.source
    own = source.val_metrics(settings)[0]
    chosen = settings.select or ("reward" if settings.trains_on_reward else own)
    return [chosen, "perplexity"] if chosen == own and not source.compares_answers else [chosen]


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


def _has_answers(examples: Sequence[Example]) -> bool:
    return any(example.completions for example in examples)


def _choices(settings: TrainSettings, own: Sequence[str], has_answers: bool) -> list[str]:
    choices = ["reward"] if settings.trains_on_reward else []
    choices += [f"reward/{name}" for name in by_unique_name(settings.reward)]
    choices += own if has_answers else own[:1] if settings.teacher else []
    has_policy = "perplexity" in own  # Only a reward model has none.
    given: dict[Need, object] = {
        "answers": settings.scores_answers,
        "policy": has_policy,
        "ratings": has_policy and has_answers and AGREEMENT in own,
        "gold": has_answers,
        "knowledge": settings.knowledge_column,
    }
    for one in possible(given, settings.metrics):
        choices += [
            name for name, metric in one.metrics.items() if metric.best and name != "reward"
        ]
    return list(dict.fromkeys(choices))
