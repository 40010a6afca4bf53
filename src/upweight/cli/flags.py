"""Flags made from settings, so that each is defined once."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Annotated, Any, get_args, get_origin

from cyclopts import Group, Parameter
from pydantic.fields import FieldInfo

from upweight.methods.config import config_class
from upweight.methods.registry import refused_keys, registered
from upweight.settings.base import Settings

Command = Callable[..., None]

_FEW_METHODS = 5
_TITLES = {
    "ModelSettings": "Model",
    "AdapterSettings": "Trained weights",
    "ReadSettings": "Reading data",
    "DateSettings": "Reading data",
    "PromptSettings": "Prompts",
    "TemplateSettings": "Prompts",
    "RewardSettings": "Rewards",
    "JudgeSettings": "Judges",
    "OptimizerSettings": "Optimizer",
    "DecodingSettings": "Decoding",
    "SamplingSettings": "Decoding",
    "GeneratorSettings": "vLLM servers",
    "MetricSettings": "Metrics",
    "EpisodeSettings": "Tools and environments",
    "ImportanceSettings": "Losses",
    "ReferenceSettings": "Losses",
    "KeepSettings": "Losses",
    "KLSettings": "Losses",
    "ClipSettings": "Losses",
    "WeightedSettings": "Losses",
    "PolicyGradientSettings": "Losses",
    "BaselineSettings": "Learning from logs",
    "DrawSettings": "Learning from logs",
    "ImitationSettings": "Learning from logs",
    "PreferenceSettings": "Learning from comparisons and labels",
    "RolloutSettings": "Sampling, online and in --rounds",
    "OnlineSettings": "Online methods",
    "GroupSettings": "Online methods",
    "TeacherSettings": "Online methods",
    "CriticSettings": "The critic",
    "ScienceQASettings": "ScienceQA",
}
_PLACEHOLDERS = {
    **dict.fromkeys(("model", "base_model", "tokenizer", "reference", "critic"), "MODEL"),
    **dict.fromkeys(("data", "val", "test", "keep"), "DATA"),
    **dict.fromkeys(("stop", "add_tokens", "prompt_template", "chat_template"), "TEXT"),
    **{"prompt": "TEXT", "system_prompt": "TEXT", "push_to_hub": "OWNER/NAME"},
    **{"out": "PATH", "cache_dir": "DIR", "reward": "REWARD"},
    **{"chat_template_kwargs": "NAME=VALUE...", "chat_template_date": "DATE"},
    **{"tools": "FILE.py:FUNCTION...", "environment": "FILE.py:CLASS", "response_template": "FILE"},
    **{"judge": "JUDGE", "teacher": "JUDGE", "rubric": "RUBRIC"},
    **{"generator": "vllm:URL", "TeacherSettings.teacher": "MODEL", "python": "PATH"},
}
_GROUPS = {title: Group(title, sort_key=place) for place, title in enumerate(_TITLES.values())}


def flags_from(
    settings: type[Settings], notes: Mapping[str, str] | None = None
) -> Callable[[Command], Command]:
    """Give a command's `**flags` one flag for each setting. It receives only those given.

    Values stay text here: the settings convert and check them, as they do a recipe's.
    `notes` end the help of the flags that they name.
    """

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        taken = {parameter.name for parameter in own}
        added = [
            _parameter(settings, name, (notes or {}).get(name, ""))
            for name in settings.model_fields
            if name not in taken
        ]
        parameters = own + added

        @wraps(command)
        def with_flags(*args: Any, **kwargs: Any) -> None:
            command(*args, **kwargs)

        with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_flags

    return decorate


def method_notes(name_methods: bool = True) -> dict[str, str]:
    """For each flag that only some methods take: which, if they are few, and their own defaults."""
    methods = registered().values()
    names = sorted(name for method in methods for name in (method.name, *method.aliases))
    notes = {"method": f"One of: {', '.join(names)}."}
    for key in refused_keys(None):
        takers = [method for method in methods if key in method.takes()]
        by_default = defaultdict(list)
        for method in takers:
            by_default[method.defaults_for({}).get(key)].append(method.name)
        usual = None, config_class().model_fields[key].default
        own = sorted(
            (it for it in by_default if it not in usual), key=lambda it: len(by_default[it])
        )
        listed = [f"{it} for {', '.join(by_default[it])}" for it in own]
        if listed and len(own) == len(by_default):
            listed[-1] = f"otherwise {own[-1]}"
        only = f"For {', '.join(method.name for method in takers)}. " * (
            name_methods and len(takers) <= _FEW_METHODS
        )
        notes[key] = only + f"By method: {'; '.join(listed)}." * bool(listed)
    return notes


def _parameter(settings: type[Settings], name: str, note: str) -> inspect.Parameter:
    field = settings.model_fields[name]
    owner = next(base for base in settings.__mro__ if name in inspect.get_annotations(base))
    options: dict[str, Any] = {
        "help": f"{help_text(field)} {note}".strip(),
        "metavar": _PLACEHOLDERS.get(f"{owner.__name__}.{name}") or _placeholder(name, field),
    }
    if owner.__name__ in _TITLES:
        options["group"] = _GROUPS[_TITLES[owner.__name__]]
    # Never optional: cyclopts would read `--val none` as a flag that was not given.
    kind: Any = bool if field.annotation in (bool, bool | None) else str
    if get_origin(field.annotation) in (list, dict) or _PLACEHOLDERS.get(name) == "DATA":
        kind = list[str]
        options |= {"consume_multiple": True, "json_list": False, "negative": ()}
    annotation = Annotated[kind, Parameter(show_default=False, **options)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=kind(), annotation=annotation
    )


def help_text(field: FieldInfo) -> str:
    text = " ".join((field.description or "").split())
    if len(choices := [leaf for leaf in _leaves(field.annotation) if isinstance(leaf, str)]) > 1:
        text += f" One of: {', '.join(choices)}."
    if field.is_required():
        text += " Required."
    if isinstance(field.default, int | float | str) and field.default not in (False, ""):
        text += f" Default: {field.default}."
    return text


def _placeholder(name: str, field: FieldInfo) -> str:
    leaves = _leaves(field.annotation)
    by_type = "N" if int in leaves else "NUMBER" if float in leaves else "NAME"
    return _PLACEHOLDERS.get(name, by_type) + "..." * (get_origin(field.annotation) is list)


def _leaves(annotation: Any) -> list[Any]:
    """The plain types and the literal values within a type."""
    return [leaf for part in get_args(annotation) for leaf in _leaves(part)] or [annotation]
