"""The rule of every converter: a key that it does not know is counted aloud."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from upweight.data.rows import CellError, quote
from upweight.runtime.terminal import counted, inflected

_MOST_WARNINGS = 12
_EMPTY: tuple[Any, ...] = (None, "", [], {})
_noted: ContextVar[set[str] | None] = ContextVar("noted", default=None)

log = logging.getLogger(__name__)


def note(remark: str) -> None:
    """Say something of the row being read. Looks at a file's first rows say nothing."""
    if (noted := _noted.get()) is not None:
        noted.add(remark)


class Remarks:
    """Counts the rows of which each remark was made."""

    def __init__(self) -> None:
        self._rows: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    @contextmanager
    def about(self, where: str) -> Iterator[None]:
        outer = _noted.set(noted := set[str]())
        try:
            yield
        finally:
            _noted.reset(outer)
            for remark in sorted(noted):
                self._rows[remark] += 1
                self._first.setdefault(remark, where)

    def warn(self) -> None:
        for remark, rows in self._rows.most_common(_MOST_WARNINGS):
            log.warning(f"In {counted(rows, 'row')}, {remark}. The first: {self._first[remark]}.")
        if (more := len(self._rows) - _MOST_WARNINGS) > 0:
            log.warning(
                f"There {inflected(more, 'is', 'are')} {counted(more, 'more such remark')}."
            )


class Fields:
    """An object's keys, which a converter takes one by one. Null counts as absent."""

    def __init__(self, value: Any, what: str) -> None:
        if not isinstance(value, Mapping):
            raise CellError(f"expected {what}, not {quote(value)}.")
        self.left = {key: item for key, item in value.items() if item is not None}
        self.what = what

    def __contains__(self, name: str) -> bool:
        return name in self.left

    def take(self, *names: str) -> Any:
        """The first of these spellings that holds something. Another that differs is left."""
        given = [name for name in names if name in self.left]
        if not given:
            return None
        value = self.left[next((n for n in given if self.left[n] not in _EMPTY), given[0])]
        for name in given:
            if self.left[name] == value:
                del self.left[name]
        return value

    def unknown(self, harmless: Collection[str] = ()) -> list[str]:
        return [
            key for key, item in self.left.items() if key not in harmless and item not in _EMPTY
        ]

    def finish(self, harmless: Collection[str] = (), fate: str = "is not read") -> None:
        for key in self.unknown(harmless):
            note(f"{self.what} has the unknown key {quote(key)}, which {fate}")
