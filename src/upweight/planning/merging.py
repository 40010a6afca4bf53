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
from upweight.planning.recipes import is_run_config, load_recipe, substitute
from upweight.run import Run
from upweight.runtime.files import expanded
from upweight.runtime.user_code import UNSAVED
from upweight.settings.base import Settings, as_list, overlay
from upweight.settings.commands import InspectSettings
from upweight.settings.decoding import DecodingSettings, MetricSettings
from upweight.settings.episodes import EpisodeSettings
from upweight.settings.prompts import PromptSettings
from upweight.settings.stored import stored_settings
from upweight.tasks.registry import get_task

Chosen = TypeVar("Chosen", bound=Settings)

_BORROWED = {
    *("task", "reward", "exact_match_rule", "judge_model"),
    *PromptSettings.model_fields,
    *DecodingSettings.model_fields,
    *MetricSettings.model_fields,
    *EpisodeSettings.model_fields,
} - {"top_k", "top_p"}  # These would turn greedy decoding into sampling.
"""What other commands take from a training recipe."""


def with_flags(recipe: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A flag that changes the method also drops what the recipe set for the old one."""
    if not (recipe.get("method") and flags.get("method")):
        return overlay(recipe, flags)
    new = find_method(flags["method"])
    try:
        old = find_method(recipe["method"])
    except UserError:  # The flag replaces a method that is gone, or was a Python object.
        old = new if recipe["method"] == UNSAVED + getattr(new, "name", "") else None
    if old is not new:
        fields = config_class(old).model_fields
        # A run's config.yaml spells out every default, and those must not hide the new method's.
        usual = {key: fields[key].default for key in (new.defaults if new else ()) if key in fields}
        usual |= old.defaults_for({"rounds": recipe.get("rounds")}) if old else {}
        own = fields.keys() - config_class().model_fields.keys()
        kept = taken_by(new, recipe, flags.get("rounds")).items()
        recipe = {k: v for k, v in kept if (k, v) not in usual.items() and k not in own}
    return overlay(recipe, flags)


def train_settings(values: Mapping[str, Any]) -> TrainConfig:
    inherited = taken_by(values.get("method"), _inherited(values, trains=True))
    return TrainConfig.of(_given(overlay(inherited, values)))


def command_settings(kind: type[Chosen], flags: Mapping[str, Any]) -> Chosen:
    """`flags` may name a `task`, and a `recipe` whose last training lends layout and rewards."""
    flags = _given(flags)
    name = flags.pop("recipe", None)
    recipe = load_recipe(name) if name else {}
    if name and is_run_config(expanded(name)):  # Its limit fitted the run's own prompts.
        recipe.pop("max_prompt_tokens", None)
    stages = [s for s in recipe.get("stages", []) if s.get("command", "train") == "train"] or [{}]
    wanted = kind.model_fields.keys() - flags.keys() | {"task"}
    lent = {k: v for k, v in overlay(recipe, stages[-1]).items() if k in _BORROWED & wanted}
    if "stages" in recipe:
        lent = substitute(lent, _places(flags, [stage["name"] for stage in recipe["stages"]]))
    inherited = _inherited(lent | flags, trains=kind is InspectSettings)
    values = {k: v for k, v in inherited.items() if k in wanted} | lent | flags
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


def _inherited(values: Mapping[str, Any], trains: bool) -> dict[str, Any]:
    stored = stored_settings(str(values["model"])) if values.get("model") else {}
    if trains:  # `with_prompt_defaults` takes it up, unless it would cut the new data's answers.
        stored.pop("max_completion_tokens", None)
    return stored | dict(get_task(str(values["task"])).defaults if values.get("task") else {})


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    """Null hides the layers beneath it, and leaves the setting at its default."""
    return {key: value for key, value in values.items() if value is not None}
