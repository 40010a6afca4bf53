"""What all settings share: unknown keys fail, and errors read as advice."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from upweight.errors import UserError
from upweight.runtime.files import expanded
from upweight.settings import trl

Item = TypeVar("Item")
Part = TypeVar("Part", bound="Settings")

_BUDGET = {"steps", "epochs"}

Rules = list[tuple[Any, str]]
"""Whether a combination of settings cannot work, and what to tell the user if so."""


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Several = Annotated[list[Item], BeforeValidator(as_list)]
"""A list, for which a single value may be given."""


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _with_known_home(name: str) -> str:
    expanded(name)
    return name


Location = Annotated[
    str, Field(min_length=1), BeforeValidator(_as_text), AfterValidator(_with_known_home)
]
"""A path or a hub id."""


def _one_or_several(value: Any) -> Any:
    names = [_as_text(name) for name in as_list(value)]
    if not names or not all(isinstance(name, str) and _with_known_home(name) for name in names):
        raise ValueError(f"give a path, several paths or a hub id, not {value!r:.60}.")
    return names if len(names) > 1 else names[0]


Data = Annotated[list[str] | str, BeforeValidator(_one_or_several)]
"""A file, a folder or a hub id, or a list of several."""


def _for_json_lines(name: str) -> str:
    path = Path(name).expanduser()
    if path.is_dir() or path.suffix.lower() in {".csv", ".tsv", ".parquet", ".xlsx", ".gz"}:
        raise ValueError(f"JSON lines are written. Name a .jsonl file, not {name!r}.")
    return name


JsonLinesFile = Annotated[Location, AfterValidator(_for_json_lines)]


def is_url(name: str | None) -> bool:
    return str(name).startswith(("http://", "https://"))


def anchored(name: Any) -> Any:
    """PATH or PATH:SUFFIX, made to mean the same from any folder. A hub id stays as it is."""
    if isinstance(name, list):
        return list(map(anchored, name))
    for path in (name, name.rpartition(":")[0]):
        if os.path.exists(whole := os.path.expanduser(path)):  # noqa: PTH110, PTH111
            return os.path.abspath(whole) + name.removeprefix(path)  # noqa: PTH100 (keeps links)
    return name


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Lay settings over others. `steps` displaces `epochs` and the reverse; stages pair by name."""
    displaced = _BUDGET if any(changes.get(key) is not None for key in _BUDGET) else set()
    merged = {key: value for key, value in base.items() if key not in displaced} | dict(changes)
    if "stages" in base and "stages" in changes:
        stages = {stage["name"]: stage for stage in base["stages"]}
        for stage in changes["stages"]:
            stages[stage["name"]] = overlay(stages.get(stage["name"], {}), stage)
        merged["stages"] = list(stages.values())
    return merged


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Settings(BaseModel):
    """Each field is a flag, a recipe key and a keyword. Its docstring is the flag's help."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate a user's values, or raise a `UserError` that names each wrong one."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise UserError("\n".join(map(cls._explain, error.errors()))) from None

    def part(self, kind: type[Part]) -> Part:
        """Only the settings of `kind`, for a function that uses no others."""
        return kind.model_construct(**{key: getattr(self, key) for key in kind.model_fields})

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        message = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return message
        name, *inner = map(str, problem["loc"])
        if problem["type"] == "extra_forbidden" and not inner:
            if advice := trl.advice(name, cls.model_fields):
                return advice
            close = difflib.get_close_matches(name.replace("-", "_"), cls.model_fields, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "See --help for the settings."
            return f"Unknown setting {name!r}. {hint}"
        # The other parts of a location are list indices and pydantic's names for a union's arms.
        options = [part for part in inner if part.isidentifier() and part not in ("str", "int")]
        where = " ".join([flag(name), *options])
        if problem["type"] == "missing":
            return f"{where} is required."
        if problem["type"] == "value_error":
            return f"{where}: {message}"
        return f"{where}: {message}, not {problem['input']!r}."
