"""From a recipe and flags to a command's settings.

Lowest first: what is stored with the model, the task's defaults, the recipe, the flags.
"""

from collections.abc import Mapping
from itertools import count, takewhile
from pathlib import Path
from typing import Any, TypeVar

from upweight.errors import UserError
from upweight.methods.config import TrainConfig, config_class
from upweight.methods.registry import find_method, taken_by
from upweight.run import Run
from upweight.settings.base import Settings, as_list
from upweight.settings.decoding import DecodingSettings, MetricSettings
from upweight.settings.prompts import PromptSettings
from upweight.settings.recipes import load_recipe, overlay, substitute
from upweight.settings.stored import stored_settings
from upweight.tasks.registry import get_task

Chosen = TypeVar("Chosen", bound=Settings)

_BORROWED = {
    *("task", "reward", "exact_match_rule", "judge_model"),
    *PromptSettings.model_fields,
    *DecodingSettings.model_fields,
    *MetricSettings.model_fields,
} - {"top_k", "top_p"}  # These would turn greedy decoding into sampling.
"""What other commands take from a training recipe."""


def with_flags(recipe: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A flag that changes the method also drops what the recipe set for the old one."""
    old, new = recipe.get("method"), flags.get("method")
    if old and new and old != new:
        method = find_method(old)
        usual = method.defaults_for({"rounds": recipe.get("rounds")}).items() if method else ()
        own = (
            method.settings.model_fields.keys() - config_class().model_fields.keys()
            if method
            else ()
        )
        kept = taken_by(new, recipe, flags.get("rounds"))
        recipe = {k: v for k, v in kept.items() if (k, v) not in usual and k not in own}
    return overlay(recipe, flags)


def train_settings(values: Mapping[str, Any]) -> TrainConfig:
    if values.get("resume") and values.get("out"):
        run = Run.at(str(values["out"]))
        if run.config.is_file():
            given = {k: v for k, v in values.items() if (k, v) != ("method", "auto")}
            values = overlay(load_recipe(run.config), given)
        elif not values.get("model"):
            raise UserError(f"{run} holds no run to resume. Check --out, or repeat the command.")
    inherited = taken_by(values.get("method"), _inherited(values))
    layered = overlay(inherited, values)
    # Named with their defaults, so that auto can layer them again and still hide the same.
    fields = config_class().model_fields
    nulls = {key for key, value in layered.items() if value is None and key in fields}
    if method := find_method(values.get("method")):
        nulls -= method.defaults.keys()
    hidden = {key: fields[key].default for key in nulls if not fields[key].is_required()}
    return TrainConfig.of(hidden | _given(layered))


def command_settings(kind: type[Chosen], flags: Mapping[str, Any]) -> Chosen:
    """`flags` may name a `task`, and a `recipe` whose last training lends layout and rewards."""
    flags = _given(flags)
    recipe = load_recipe(flags.pop("recipe")) if "recipe" in flags else {}
    stages = [s for s in recipe.get("stages", []) if s.get("command", "train") == "train"] or [{}]
    wanted = kind.model_fields.keys() - flags.keys() | {"task"}
    lent = {k: v for k, v in overlay(recipe, stages[-1]).items() if k in _BORROWED & wanted}
    if "stages" in recipe:
        lent = substitute(lent, _places(flags, [stage["name"] for stage in recipe["stages"]]))
    values = {k: v for k, v in _inherited(lent | flags).items() if k in wanted} | lent | flags
    values.pop("task", None)
    return kind.parse(_given(values))


def _places(flags: Mapping[str, Any], stages: list[str]) -> dict[str, str]:
    """${data} is the data's folder, and a stage is its latest folder beside the model's."""
    data = Path(str(as_list(flags.get("data", ""))[0])).expanduser()
    beside = Run.at(str(flags.get("model", ""))).path.parent
    places = {"data": str(data if data.is_dir() else data.parent)}
    for name in stages:
        rounds = takewhile(Path.exists, (beside / f"{name}-{number}" for number in count(1)))
        if finished := [folder for folder in (beside / name, *rounds) if Run(folder).finished]:
            places[name] = str(finished[-1])
    return places


def _inherited(values: Mapping[str, Any]) -> dict[str, Any]:
    stored = stored_settings(str(values["model"])) if values.get("model") else {}
    return stored | dict(get_task(str(values["task"])).defaults if values.get("task") else {})


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    """Null hides the layers beneath it, and leaves the setting at its default."""
    return {key: value for key, value in values.items() if value is not None}
