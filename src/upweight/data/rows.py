"""A row as any format gives it, and the limits on one."""

import base64
import math
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from upweight.errors import UserError

MAX_RECORD_CHARS = 16_000_000
MAX_NESTING = 64

_short = reprlib.Repr()
_short.maxstring = 60
_short.maxlevel = 2


@dataclass(frozen=True, slots=True)
class Row:
    """A row's cells by column, before anything is known of their meaning."""

    values: dict[str, Any]
    where: str
    """The file and line, as in `logs.csv, line 3`."""

    def error(self, column: str, problem: str) -> UserError:
        return UserError(f"{self.where}, column {column!r}: {problem}")


class CellError(ValueError):
    """What is wrong with a value. The caller adds the file, line and column."""


def quote(value: Any) -> str:
    """A value for a message: short, and with no control characters."""
    return _short.repr(value)


@contextmanager
def errors_named(row: Row, kind: str) -> Iterator[None]:
    """For converting a row of a file that holds this `kind` of data."""
    try:
        yield
    except CellError as error:
        raise UserError(f"{row.where}: {error}") from None
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise UserError(
            f"{row.where}: the file holds {kind}, but this row does not fit ({error!r}). "
            "Mend or remove it, or name the columns with --completion-column."
        ) from None


def too_large(where: str) -> UserError:
    return UserError(
        f"{where}: the record is longer than the limit of {MAX_RECORD_CHARS:,} characters. "
        "Look for a missing quote or line end, and keep one example to a record."
    )


def too_deep(where: str) -> UserError:
    return UserError(
        f"{where}: the record is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."
    )


def check_limits(row: Row) -> None:
    level: list[Any] = [row.values]
    size = 0
    for _ in range(MAX_NESTING + 1):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, dict):
                inner.extend(value.values())
            elif isinstance(value, list):
                inner.extend(value)
        if size > MAX_RECORD_CHARS:
            raise too_large(row.where)
        if not inner:
            return
        level = inner
    raise too_deep(row.where)


def jsonable(value: Any) -> Any:
    """`value` as strict JSON can hold it: dates as text, bytes as Base64 and NaN as null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers
        return jsonable(value.tolist())
    if hasattr(value, "getbands"):  # a PIL image
        from datasets import Image

        return jsonable(Image().encode_example(value))
    return None if type(value).__name__ in ("NAType", "NaTType") else str(value)
