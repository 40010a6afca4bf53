"""JSON objects, one a line or in an array, whatever the file is called."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from upweight.data.columns import NAMES, named
from upweight.data.rows import (
    MAX_NESTING,
    MAX_RECORD_CHARS,
    Row,
    check_limits,
    quote,
    too_deep,
    too_large,
)
from upweight.errors import UserError
from upweight.runtime.text import CHUNK

_GAP = re.compile(r"[\s,\ufeff]*")  # joined files have a byte-order mark in the middle
_DECODER = json.JSONDecoder()
_CHAT_IDS = ("conversation_id", "chat_id", "thread_id", "session_id", "dialogue_id")
_WRAPPERS = ("data", "rows", "records", "examples", "items")


def read_json(file: TextIO, name: str, bare_chats: bool) -> Iterator[Row]:
    """With `bare_chats`, an array of chat messages is one row, whose column is `messages`."""
    cursor = _Cursor(file, name)
    while cursor.peek():
        if cursor.skip("["):
            yield from _array(cursor, bare_chats)
        else:
            row = cursor.row()
            only = cursor.rows == 1 and not cursor.peek()
            yield from _unwrap(row, name) if only else [row]


def _array(cursor: "_Cursor", bare_chats: bool, is_inner: bool = False) -> Iterator[Row]:
    where, items = cursor.where, _items(cursor, bare_chats and not is_inner)
    first = list(islice(items, 1))
    if not (bare_chats and first and _is_message(first[0].values)):
        yield from chain(first, items)
        return
    messages = [item.values for item in chain(first, items)]
    for key in named(messages[0], _CHAT_IDS):
        if any(message.get(key) != messages[0][key] for message in messages):
            raise UserError(
                f"{where}: these messages are of several conversations, going by {key!r}. "
                "Give each conversation an array or a row of its own."
            )
    check_limits(row := Row({"messages": messages}, where))
    yield row


def _is_message(values: dict[str, Any]) -> bool:
    has_turn = values.keys() >= {"role", "content"} or values.keys() >= {"from", "value"}
    return has_turn and not named(values, [*NAMES["prompt"], *NAMES["messages"]])


def _items(cursor: "_Cursor", may_nest: bool) -> Iterator[Row]:
    while not cursor.skip("]"):
        if not cursor.peek():
            raise UserError(
                f"{cursor.where}: the JSON array has no closing ]. "
                "The file may have been cut short, so export it again."
            )
        if may_nest and cursor.skip("["):
            yield from _array(cursor, bare_chats=True, is_inner=True)
        else:
            yield cursor.row()


def _unwrap(row: Row, name: str) -> list[Row]:
    """The rows of a file that is one object, such as `{"data": [...]}`."""
    if named(row.values, ["prompt", "question", "instruction", "messages", "chosen"]):
        return [row]
    for key in _WRAPPERS:
        items = row.values.get(key)
        if items and isinstance(items, list) and all(isinstance(item, dict) for item in items):
            return [Row(item, f"{name}, item {n} of {key!r}") for n, item in enumerate(items, 1)]
    return [row]


class _Cursor:
    """A position in a JSON file, of which only the part at hand is in memory."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = "", 0, 1
        self.rows = 0

    @property
    def where(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not a separator. Empty at the end of the file."""
        while True:
            gap = _GAP.match(self._text, self._at)
            self._advance(gap.end() if gap else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def row(self) -> Row:
        if self.peek() != "{":
            found = self._text[self._at : self._at + 40].partition("\n")[0]
            raise UserError(
                f"{self.where}: found {quote(found)} where a JSON object should begin. "
                'Mend or remove it: a row looks like {"prompt": "...", "completion": "..."}.'
            )
        values, end = self._decode()
        row = Row(values, self.where)
        if end - self._at > MAX_RECORD_CHARS:
            raise too_large(row.where)
        if sum(self._text.count(bracket, self._at, end) for bracket in "[{") > MAX_NESTING:
            check_limits(row)
        self._advance(end)
        self.rows += 1
        return row

    def _decode(self) -> tuple[dict[str, Any], int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if cut_off and len(self._text) - self._at > MAX_RECORD_CHARS:
                    raise too_large(self.where) from None
                if not (cut_off and self._read_more()):
                    raise self._broken(error) from None
            except RecursionError:
                raise too_deep(self.where) from None
            except ValueError:
                raise UserError(f"{self.where}: a number has too many digits. Quote it.") from None

    def _broken(self, error: json.JSONDecodeError) -> UserError:
        line = self._line + self._text.count("\n", self._at, error.pos)
        near = self._text[max(self._at, error.pos - 30) : error.pos + 10]
        return UserError(
            f"{self.where}: this record is not valid JSON ({error.msg.removesuffix(' at')} at "
            f"line {line}, near {quote(near)}). Mend or remove it."
        )

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        # Doubling keeps the time linear when one record spans many reads.
        more = self._file.read(max(CHUNK, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
