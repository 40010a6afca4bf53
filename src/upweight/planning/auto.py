"""`--method auto`: the method from the data and the rewards, its settings from the hardware.

docs/results.md has the study that these choices rest on.
"""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from upweight.data.reading.dataset import Dataset
from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.methods.config import TrainConfig
from upweight.methods.method import DataKind, Method
from upweight.methods.registry import auto_choices, refused_keys
from upweight.planning.budget import online_batch_size
from upweight.planning.merging import train_settings
from upweight.planning.recipes import load_recipe
from upweight.planning.reward_logits import with_stored_logits
from upweight.run import Run
from upweight.runtime.processes import on_first
from upweight.runtime.user_code import UNSAVED
from upweight.settings import trl
from upweight.settings.base import flag
from upweight.settings.prompts import FITTED_KEYS
from upweight.settings.rewards import NEEDS_GOLD
from upweight.sources.online.source import Rollouts

_ROUNDS = 4
_ONLINE_KL_WEIGHT = 0.04
"""GRPO's published one. Without any, it games a classifier within a few dozen updates."""
_MAY_CHOOSE = {
    *("rounds", "rollout_size", "batch_size", "epochs", "kl_weight", "lr"),
    *("activation_checkpointing", "quantize"),
}

log = logging.getLogger(__name__)


_REASONS: dict[DataKind, str] = {
    "rounds": "--rounds scores the model's own answers",
    "pairs": "the data compares answers without scoring them",
    "scores": "the data holds scored answers",
    "unscored": "--reward can score the data's answers",
    "prompts": "there are prompts and a reward to call",
    "judged": "there are prompts and a judge, whose calls are costly",
    "demonstrations": "no score tells the data's answers apart, so they are to be imitated",
}


class Choice(NamedTuple):
    """Why a method was chosen, and the settings that came with it."""

    reason: str
    settings: dict[str, Any]


def with_method(settings: TrainConfig, dataset: Dataset) -> tuple[TrainConfig, Choice]:
    """The settings with a method in place of auto: the first that suits the data and the flags."""
    kind = _kind_of_data(settings, dataset)
    methods, reason, obstacles = auto_choices(kind), _REASONS[kind], []
    for method in methods:
        own = _own_settings(method, kind, settings, len(dataset.examples))
        if key := _obstacle(method, methods, settings.model_copy(update=own)):
            obstacles.append(flag(key))
            continue
        reason += f" and {obstacles[0]} is given" if obstacles else ""
        return _amended(settings, {"method": method.name, **own}), Choice(reason, own)
    hint = trl.beta_hint(methods[0].takes()) * (obstacles[0] == "--beta")
    raise UserError(
        f"--method auto would choose {methods[0].name}, since {reason}, and that does not "
        f"take {obstacles[0]}. Leave it out, or name a --method.{hint}"
    )


def _own_settings(
    method: Method, kind: DataKind, settings: TrainConfig, prompts: int
) -> dict[str, Any]:
    if not isinstance(method.source, Rollouts):
        rounds = _ROUNDS if kind in ("prompts", "judged") else settings.rounds
        return {"rounds": rounds} if rounds else {}
    if method is not auto_choices(kind)[0]:  # The user's own flags led to it.
        return {}
    own = {"batch_size": online_batch_size(prompts), "kl_weight": _ONLINE_KL_WEIGHT}
    return {key: value for key, value in own.items() if key not in settings.model_fields_set}


def _obstacle(method: Method, rivals: list[Method], settings: TrainConfig) -> str | None:
    """A setting of the user's that this method cannot go with."""
    if refused := settings.changed() & refused_keys(method, settings.rounds):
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


def with_sound_settings(
    settings: TrainConfig, splits: Splits, choice: Choice, stand_in: str | None
) -> TrainConfig:
    """Fill in what depends on the model and the machine, and tell the user of the whole choice."""
    from upweight.planning.sizing import sized  # imports torch

    sized_as = settings.with_model(stand_in) if stand_in else settings
    changes, grounds = on_first(lambda: sized(sized_as, splits))
    chosen, shown = _amended(settings, changes), choice.settings | changes
    flags = " ".join(flag(key) + f" {value}" * (value is not True) for key, value in shown.items())
    sizing = f", with {flags} for {grounds}" if flags else ""
    log.info("Chose %s, since %s%s.", chosen.method, choice.reason, sizing)
    return chosen


def as_chosen(settings: TrainConfig) -> TrainConfig:
    """A run that has begun keeps how it built its model and read its data, and what was chosen."""
    run, settings = Run.at(settings.out), with_stored_logits(settings)
    if not settings.resume or not on_first(lambda: run.begun):
        return settings
    stored = load_recipe(run.config)
    chosen = FITTED_KEYS | ({"method", *_MAY_CHOOSE} if settings.method == "auto" else set())
    open_keys = (stored.keys() & chosen) - settings.changed()
    open_keys |= {"data_version", "loading_version"} - settings.model_fields_set
    return _amended(settings, {key: stored.get(key) for key in open_keys})


def _amended(settings: TrainConfig, changes: Mapping[str, Any]) -> TrainConfig:
    """Through the layers again, since a task may have defaults for the chosen method."""
    given = {key: getattr(settings, key) for key in settings.model_fields_set - {"resume"}}
    if settings.method.startswith(UNSAVED):  # Its name cannot find it again.
        given["method"] = settings.definition
    return train_settings(given | dict(changes)).model_copy(update={"resume": settings.resume})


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
        return "pairs" if dataset.reward_kind == "implied" else "scores"
    if can_score and not rewards:
        if levels and not is_key:
            return "unscored"
        has_judge = any(spec.train and spec.kind == "judge" for spec in settings.reward)
        return "judged" if has_judge else "prompts"
    if rewards and (None in levels or max(rewards) <= 0):
        raise UserError(
            f"Every score in {settings.data} is {max(rewards):g}, so nothing tells good answers "
            "from bad. Give the others a score too, as `upweight score` does, or imitate them all "
            "with --method nll."
        )
    if levels:
        return "demonstrations"
    raise UserError(
        f"{settings.data} has only prompts. Give a --reward to score the model's own answers, "
        "or name a column of answers with --completion-column."
    )
