"""Recipes: YAML files of settings, a user's own or one that ships in the package."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from upweight.errors import UserError
from upweight.planning.migration import current_settings
from upweight.settings.base import overlay
from upweight.settings.yaml_files import read_yaml, setting_name

STAGE_KEYS = ("name", "command", "repeat")
"""What a stage says about itself, beside its settings."""

_SHIPPED = Path(__file__).parent.parent / "recipes"
_PLACEHOLDER = re.compile(r"\$\{([\w|-]+)\}")
_RUN_FILES = ("run.json", "train.log")


def shipped_recipes() -> list[str]:
    # Files that begin with an underscore hold what several recipes share.
    return sorted(path.stem for path in _SHIPPED.glob("[!_]*.yaml"))


def load_recipe(name_or_path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings of a recipe, laid over those of the recipes that it extends."""
    return _load(_find(os.fspath(name_or_path), Path()), ())


def is_run_config(path: Path) -> bool:
    return path.name == "config.yaml" and any(path.with_name(file).exists() for file in _RUN_FILES)


def _find(name: str, folder: Path) -> Path:
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (Path's raises on an unknown user)
    if path.is_file():
        return path
    shipped = {file.stem.replace("_", "-"): file for file in _SHIPPED.glob("*.yaml")}
    if found := shipped.get(name.lower().replace("_", "-")):
        return found
    names = shipped_recipes()
    close = difflib.get_close_matches(name.lower(), names, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Shipped recipes: {', '.join(names)}."
    raise UserError(f"There is no recipe file {path}, nor a shipped recipe of that name. {hint}")


def _load(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise UserError(f"{path} ends up extending itself. Remove one `extends` line.")
    recipe = _settings(read_yaml(path), str(path))
    if is_run_config(path):
        recipe = current_settings(recipe)
    if "stages" in recipe:
        recipe["stages"] = _stages(recipe["stages"], path)
    if "extends" not in recipe:
        return recipe
    parent = recipe.pop("extends")
    if not isinstance(parent, str):
        raise UserError(f"{path}: `extends` takes one recipe's name or path, not {parent!r}.")
    return overlay(_load(_find(parent, path.parent), (*children, path.resolve())), recipe)


def _settings(values: Any, where: str) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise UserError(f"{where} holds no settings. Write one on each line, as in `lr: 1e-5`.")
    return {setting_name(key): value for key, value in values.items()}


def _stages(listed: Any, path: Path) -> list[dict[str, Any]]:
    if not isinstance(listed, list) or not listed:
        raise UserError(f"{path}: `stages` takes a list, each item beginning `- name: NAME`.")
    stages = [_settings(stage, f"{path}: stage {n}") for n, stage in enumerate(listed, 1)]
    taken = {"data"}  # ${data} is the recipe's data, so it cannot be a stage's folder.
    for number, stage in enumerate(stages, 1):
        name = stage.get("name")
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name) or name in taken:
            raise UserError(
                f"{path}: stage {number} needs a `name` of its own, made of letters, digits, "
                f"_ and -, and other than 'data'. It has {name!r}."
            )
        if not isinstance(stage.get("repeat", False), bool):
            raise UserError(
                f"{path}: `repeat` takes true or false. Give the count at the top, as `rounds: 3`."
            )
        taken.add(name)
    return stages


def substitute(values: Mapping[str, Any], places: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each ${NAME}, at any depth, and each ${A|B} by the first that is known.

    In a template it stays: a dollar sign and a column.
    """

    def place(match: re.Match[str]) -> Any:
        found = [places[name] for name in match[1].split("|") if name in places]
        if not found:
            known = ", ".join(f"${{{name}}}" for name in places)
            raise UserError(f"{match[0]} names no earlier stage. Known here: {known}.")
        if isinstance(found[0], list) and match[0] != match.string:
            raise UserError(f"{match.string} needs one folder as --data, not several files.")
        return found[0]

    def filled(value: Any) -> Any:
        if isinstance(value, str):
            whole = _PLACEHOLDER.fullmatch(value)
            return place(whole) if whole else _PLACEHOLDER.sub(place, value)
        if isinstance(value, list):
            return [filled(item) for item in value]
        return substitute(value, places) if isinstance(value, Mapping) else value

    return {k: v if str(k).endswith("template") else filled(v) for k, v in values.items()}
