"""A row of a source file, whose faults are reported with its file, line and column."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from upweight.data.cells import ScoreReader, structure
from upweight.data.columns import plain
from upweight.data.rows import CellError
from upweight.errors import UserError

Split = Literal["train", "val", "test"]
Item = TypeVar("Item")


@dataclass(frozen=True, slots=True)
class SourceRow:
    """A row of a task's source. Of several column names, the first that it has is read."""

    values: Mapping[str, Any]
    split: Split | None
    where: str
    """The file, and the line if there is one."""

    def has(self, *names: str) -> bool:
        return any(self._key(name) is not None for name in names)

    def get(self, *names: str) -> Any:
        for name in names:
            if (key := self._key(name)) is not None:
                return self.values[key]
        wanted = " or ".join(map(repr, names))
        raise self.error(f"no column {wanted}, only {', '.join(map(repr, self.values)) or 'none'}")

    def text(self, *names: str) -> str:
        value = self.get(*names)
        if isinstance(value, list | dict):
            raise self.error(f"{names[0]!r} must be text, not {value!r:.40}")
        return "" if value is None else str(value).replace("\r\n", "\n").strip()

    def number(self, *names: str) -> float:
        value = self.get(*names)
        with suppress(CellError):  # Its advice names flags that `prepare` does not have.
            if (number := ScoreReader()(value)) is not None:
                return number
        raise self.error(f"{names[0]!r} must be a plain number such as 1234.5, not {value!r:.40}")

    def items(self, name: str, kind: type[Item]) -> list[Item]:
        value = self._structure(name)
        if not isinstance(value, list) or not all(isinstance(item, kind) for item in value):
            raise self.error(f"{name!r} must be a list of {kind.__name__}, not {value!r:.40}")
        return value

    def child(self, name: str) -> "SourceRow":
        value = self._structure(name)
        if not isinstance(value, dict):
            raise self.error(f"{name!r} must be an object, not {value!r:.40}")
        return replace(self, values=value)

    def children(self, name: str) -> list["SourceRow"]:
        return [replace(self, values=values) for values in self.items(name, dict)]

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.where}: {problem}. Mend the row, or check that the task is right.")

    def _structure(self, name: str) -> Any:
        try:
            return structure(self.get(name))
        except CellError:
            raise self.error(f"{name!r} is not valid JSON") from None

    def _key(self, name: str) -> str | None:
        if name in self.values:
            return name
        return next((key for key in self.values if plain(key) == plain(name)), None)
