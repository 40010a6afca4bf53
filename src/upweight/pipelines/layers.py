"""From a recipe and flags to a command's settings.

Lowest first: what is stored with the model, the task's defaults, the recipe, the flags.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from upweight.settings.base import Settings
from upweight.settings.decoding import DecodingSettings, MetricSettings
from upweight.settings.families import refused_keys
from upweight.settings.prompts import PromptSettings
from upweight.settings.recipes import load_recipe, overlay, substitute
from upweight.settings.stored import stored_settings
from upweight.settings.train import TrainSettings
from upweight.tasks.registry import get_task

Chosen = TypeVar("Chosen", bound=Settings)

_BORROWED = {
    *("task", "reward"),
    *PromptSettings.model_fields,
    *DecodingSettings.model_fields,
    *MetricSettings.model_fields,
}
"""What other commands take from a training recipe."""


def train_settings(values: Mapping[str, Any]) -> TrainSettings:
    if values.get("resume") and (config := Path(str(values.get("out"))) / "config.yaml").is_file():
        values = overlay(load_recipe(config), values)
    refused = refused_keys(str(values.get("method")))
    inherited = {key: value for key, value in _inherited(values).items() if key not in refused}
    return TrainSettings.parse(_given(overlay(inherited, values)))


def command_settings(kind: type[Chosen], flags: Mapping[str, Any]) -> Chosen:
    """`flags` may name a `task`, and a `recipe` whose last stage lends its layout and rewards."""
    flags = _given(flags)
    recipe = load_recipe(flags.pop("recipe")) if "recipe" in flags else {}
    recipe = overlay(recipe, recipe.get("stages", [{}])[-1])
    data = Path(str(flags.get("data", "")))
    places = {"data": str(data if data.is_dir() else data.parent)}
    borrowed = {key: value for key, value in recipe.items() if key in _BORROWED}
    lent = _inherited(borrowed | flags) | borrowed
    taken = {
        key: substitute(value, places)
        for key, value in lent.items()
        if key in kind.model_fields and key not in flags
    }
    flags.pop("task", None)
    return kind.parse(_given(taken) | flags)


def _inherited(values: Mapping[str, Any]) -> dict[str, Any]:
    stored = stored_settings(str(values["model"])) if values.get("model") else {}
    return stored | dict(get_task(str(values["task"])).defaults if values.get("task") else {})


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    """Null hides the layers beneath it, and leaves the setting at its default."""
    return {key: value for key, value in values.items() if value is not None}
