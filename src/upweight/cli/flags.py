"""Flags made from settings, so that each is defined once."""

import inspect
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Annotated, Any, Literal, get_args, get_origin

from cyclopts import Group, Parameter
from pydantic.fields import FieldInfo

from upweight.settings.base import Settings

Command = Callable[..., None]

_TITLES = {
    "ModelSettings": "Model",
    "AdapterSettings": "Trained weights",
    "ReadSettings": "Reading data",
    "PromptSettings": "Prompts",
    "RewardSettings": "Rewards",
    "OptimizerSettings": "Optimizer",
    "DecodingSettings": "Decoding",
    "MetricSettings": "Metrics",
    "RatioSettings": "Reference and clipping",
    "OfflineSettings": "Offline methods",
    "PreferenceSettings": "dpo, pro and reward_model",
    "OnlineSettings": "ppo, grpo and rloo",
    "PPOSettings": "ppo",
}
_GROUPS = {
    name: Group(title, sort_key=place) for place, (name, title) in enumerate(_TITLES.items())
}


def flags_from(settings: type[Settings]) -> Callable[[Command], Command]:
    """Give a command's `**flags` one flag for each setting. It receives only those given.

    Values stay text here: the settings convert and check them, as they do a recipe's.
    """

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        parameters = [*own, *_parameters(settings, skipped={parameter.name for parameter in own})]

        @wraps(command)
        def with_flags(*args: Any, **kwargs: Any) -> None:
            command(*args, **kwargs)

        with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_flags

    return decorate


def _parameters(settings: type[Settings], skipped: set[str]) -> Iterator[inspect.Parameter]:
    for name, field in settings.model_fields.items():
        if name in skipped:
            continue
        owner = next(base for base in settings.__mro__ if name in inspect.get_annotations(base))
        options: dict[str, Any] = {"help": _help(field), "group": _GROUPS.get(owner.__name__)}
        kind: Any = str
        if field.annotation is bool:
            kind = bool
        elif get_origin(field.annotation) is list:
            kind = list[str]
            options |= {"consume_multiple": True, "json_list": False, "negative": ()}
        annotation = Annotated[kind | None, Parameter(**options)]  # type: ignore[valid-type]
        yield inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )


def _help(field: FieldInfo) -> str:
    text = " ".join((field.description or "").split())
    if choices := _choices(field.annotation):
        text += f" One of: {', '.join(choices)}."
    if isinstance(field.default, int | float | str) and field.default not in (False, ""):
        text += f" Default: {field.default}."
    return text


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation)) if len(get_args(annotation)) > 1 else []
    return [choice for part in get_args(annotation) for choice in _choices(part)]
