"""`--method auto`: the method, from the data and the rewards.

docs/results.md has the study that these choices rest on.
"""

from collections.abc import Sequence, Set
from typing import Any, NamedTuple

from upweight.data.denoising import has_near_misses
from upweight.data.rating_model import RATING_LEVELS
from upweight.data.reading.dataset import Dataset
from upweight.data.records import Example
from upweight.errors import UserError
from upweight.methods.config import TrainConfig
from upweight.methods.method import DataKind, Method
from upweight.methods.registry import auto_choices, refused_keys
from upweight.planning.request import Request
from upweight.settings import trl
from upweight.settings.base import flag
from upweight.settings.rewards import NEEDS_GOLD
from upweight.sources.online.source import Rollouts

_ROUNDS = 4
_SINGLE_SHARE = 0.5
ENOUGH_UPDATES = 24
"""Fewer leave a new style or format half learnt."""
_REASONS: dict[DataKind, str] = {
    "rounds": "--rounds scores the model's own answers",
    "pairs": "the data compares answers without scoring them",
    "scores": "the data holds scored answers",
    "near_misses": "many badly rated answers are worded like good ones",
    "unscored": "--reward can score the data's answers",
    "prompts": "there are prompts and a reward to call",
    "judged": "there are prompts and a judge, whose calls are costly",
    "demonstrations": "no score tells the data's answers apart, so they are to be imitated",
}


class Choice(NamedTuple):
    """Why auto chose the method, if it did, and the settings that were chosen with it."""

    reason: str | None
    settings: dict[str, Any]


def with_method(request: Request, dataset: Dataset) -> tuple[TrainConfig, Choice]:
    """In place of auto, the first method that suits the data and the flags."""
    given, prompts = request.settings, len(dataset.examples)
    if given.method != "auto":
        choice = Choice(None, _batch_size(given.definition, request, prompts))
        return request.with_values(choice.settings), choice
    kind = _kind_of_data(given, dataset)
    methods, reason, obstacles = auto_choices(kind), _REASONS[kind], []
    methods += auto_choices("scores") if kind == "near_misses" else []
    for method in methods:
        own = _batch_size(method, request, prompts)
        if not isinstance(method.source, Rollouts) and kind in ("prompts", "judged"):
            own["rounds"] = _ROUNDS
        if key := _obstacle(method, methods, given.model_copy(update=own), given.model_fields_set):
            obstacles.append(flag(key))
            continue
        reason += f" and {obstacles[0]} is given" if obstacles else ""
        return request.with_values({"method": method.name, **own}), Choice(reason, own)
    hint = trl.beta_hint(methods[0].takes()) * (obstacles[0] == "--beta")
    raise UserError(
        f"--method auto would choose {methods[0].name}, since {reason}, and that does not "
        f"take {obstacles[0]}. Leave it out, or name a --method.{hint}"
    )


def _batch_size(method: Method, request: Request, prompts: int) -> dict[str, Any]:
    """Few prompts must still give an online method enough updates."""
    usual, is_open = request.settings.batch_size, not request.values.get("rollout_size")
    is_open &= "batch_size" not in request.settings.model_fields_set
    size = max(2, min(prompts // ENOUGH_UPDATES, usual))
    is_smaller = is_open and size < usual and isinstance(method.source, Rollouts)
    return {"batch_size": size} if is_smaller else {}


def _obstacle(
    method: Method, rivals: list[Method], settings: TrainConfig, given: Set[str]
) -> str | None:
    """A setting of the user's that this method cannot go with."""
    if refused := refused_keys(method, settings.rounds) & given:
        return min(refused)
    measured = {one for one in rivals if settings.select in one.source.val_metrics(settings)}
    if measured and method not in measured:
        return "select"
    if isinstance(method.source, Rollouts) and method is rivals[0]:
        if settings.samples == 1:
            return "samples"
        if (settings.rollout_size or 0) % settings.batch_size:
            return "rollout_size"
    return None


def _suits_imitation(examples: Sequence[Example], levels: Set[float]) -> bool:
    """Pushing down a near miss also pushes down the good answer that it resembles.

    Answers to one prompt show exactly where they differ, so they are better compared.
    """
    logged = ({one.text for one in it.completions if not one.is_correction} for it in examples)
    single = sum(len(texts) == 1 for texts in logged)
    are_ratings = len(levels) <= RATING_LEVELS and single >= _SINGLE_SHARE * len(examples)
    return are_ratings and has_near_misses(examples)


def _kind_of_data(settings: TrainConfig, dataset: Dataset) -> DataKind:
    levels = {one.reward for example in dataset.examples for one in example.completions}
    rewards = {reward for reward in levels if reward is not None}
    can_score = settings.trains_on_reward
    # Such a reward takes the data's answers for the right ones, and would give each full marks.
    is_key = any(s.train and s.kind in NEEDS_GOLD and not s.column for s in settings.reward)
    answers = (one for example in dataset.examples for one in example.completions)
    is_key |= settings.has_episodes and not any(one.episode for one in answers)

    if settings.rounds:
        return "rounds"
    if len(rewards) > 1:
        if dataset.reward_kind == "implied":
            return "pairs"
        return "near_misses" if _suits_imitation(dataset.examples, rewards) else "scores"
    if can_score and not rewards:
        if levels and not is_key:
            return "unscored"
        has_judge = any(spec.train and spec.kind == "judge" for spec in settings.reward)
        return "judged" if has_judge else "prompts"
    if rewards and (None in levels or max(rewards) <= 0):
        raise UserError(
            f"Every score in {settings.data} is {max(rewards):g}, so nothing tells good answers "
            "from bad. Give the others a score too, as `upweight score` does, or imitate them all "
            "with --method sft --imitate all."
        )
    if levels:
        return "demonstrations"
    raise UserError(
        f"{settings.data} has only prompts. Give a --reward to score the model's own answers, "
        "or name a column of answers with --completion-column."
    )
