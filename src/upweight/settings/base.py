"""What all settings share: unknown keys fail, and errors read as advice."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from upweight.errors import UserError

Item = TypeVar("Item")


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Several = Annotated[list[Item], BeforeValidator(_as_list)]
"""A list, for which a single value may be given."""

Location = Annotated[str, BeforeValidator(lambda v: str(v) if hasattr(v, "__fspath__") else v)]
"""A path or a hub id."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Settings(BaseModel):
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

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        message = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return message
        name, *inner = map(str, problem["loc"])
        if problem["type"] == "extra_forbidden" and not inner:
            close = difflib.get_close_matches(name.replace("-", "_"), cls.model_fields, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "See --help for the settings."
            return f"Unknown setting {name!r}. {hint}"
        where = " ".join([flag(name), *inner])
        if problem["type"] == "missing":
            return f"{where} is required."
        if problem["type"] == "value_error":
            return f"{where}: {message}"
        return f"{where}: {message}, not {problem['input']!r}."
