"""Finding a method: by its name, in a user's file, or as `auto`'s choice."""

import difflib
import pkgutil
import re
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from upweight import methods
from upweight.errors import UserError
from upweight.methods.method import DataKind, Method
from upweight.runtime.files import expanded
from upweight.runtime.user_code import UNSAVED, run_file
from upweight.settings.sources import RolloutSettings
from upweight.sources.source import POLICY_KEYS

BY_TRL_COMMAND = {name: name for name in ("sft", "dpo", "kto", "grpo", "rloo")}
BY_TRL_COMMAND |= {"reward": "reward_model", "distillation": "distill"}


@cache
def registered() -> dict[str, Method]:
    names = (module.name for module in pkgutil.iter_modules(methods.__path__, "upweight.methods."))
    return {one.name: one for name in names for one in _methods_in(import_module(name)).values()}


def find_method(given: object) -> Method | None:
    """None for auto."""
    if isinstance(given, Method):
        return given
    if given in (None, "auto"):
        return None
    name = str(given)
    if name.startswith(UNSAVED):
        raise UserError(
            f"The method {name.removeprefix(UNSAVED)} was a Python object, so it cannot be loaded. "
            "Pass it again from Python."
        )
    if in_file := re.fullmatch(r"(.+\.py):(\w+)", name):
        return _load(*in_file.groups())
    known = {alias: one for one in registered().values() for alias in (one.name, *one.aliases)}
    if name not in known:
        hint = "".join(f" Did you mean {it!r}?" for it in difflib.get_close_matches(name, known, 1))
        raise UserError(
            f"--method: there is no {name!r}.{hint} Give FILE.py:NAME, auto or one of "
            f"{', '.join(known)}."
        )
    return known[name]


def auto_choices(kind: DataKind) -> list[Method]:
    suited = (method for method in registered().values() if kind in method.auto)
    return sorted(suited, key=lambda method: method.auto[kind])


def refused_keys(method: Method | None, rounds: object = None) -> set[str]:
    """The settings that would have no effect on this method. For auto: on one that it may pick."""
    special = set().union(*(one.takes(rounds=True) for one in registered().values()))
    if method:
        return special - method.takes(rounds)
    return special - POLICY_KEYS - {"rounds", *(RolloutSettings.model_fields if rounds else ())}


def taken_by(method: object, values: Mapping[str, Any], rounds: object = None) -> dict[str, Any]:
    """`values` without the settings that are only for other methods."""
    refused = refused_keys(find_method(method), rounds or values.get("rounds"))
    return {key: value for key, value in values.items() if key not in refused}


def _load(file: str, name: str) -> Method:
    path = expanded(file).resolve()
    if not path.is_file():
        raise UserError(f"The file {file} does not exist. Check the path in --method.")
    found = _methods_in(run_file(path))
    if name not in found:
        raise UserError(f"{file} has no Method {name!r}. It has: {', '.join(found) or 'none'}.")
    return found[name]


def _methods_in(module: ModuleType) -> dict[str, Method]:
    return {name: value for name, value in vars(module).items() if isinstance(value, Method)}
