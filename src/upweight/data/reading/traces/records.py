"""What a row of a trace may hold."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from upweight.data.dialects.payloads import request_items, response_items
from upweight.data.dialects.reading import read_messages
from upweight.data.dialects.turns import NO_ANSWER
from upweight.data.records import Message
from upweight.data.tools import read_tools

Values = dict[str, Any]
NOT_A_CALL = "no call of a model"
_KEPT = (
    *("role", "content", "reasoning_content", "thinking", "reasoning", "name", "images"),
    *("tool_calls", "tool_call_id", "weight", "left_out"),
)


@dataclass(slots=True)
class Call:
    """One request to a model, with one answer."""

    prompt: list[Message]
    answer: list[Message]
    tools: Any
    id: str | None
    other_ids: Sequence[str] = ()
    trace: str | None = None
    """The id of the work that it was a step of."""
    previous: str | None = None
    """The id of the call that it continues, where its prompt holds only what is new."""
    scores: dict[str, Any] = field(default_factory=dict)
    columns: Values = field(default_factory=dict)
    where: str = ""


class Score(NamedTuple):
    """A rating of a call, or of all the calls of a trace."""

    name: str
    value: Any
    call: str | None
    trace: str | None = None
    id: str | None = None
    """An export may list one score twice."""


class Lost(NamedTuple):
    """A call that is left out. Its scores must go to no other."""

    reason: str
    id: str | None


Entry = Call | Score | Lost | str
"""A string is the reason for leaving a row out."""


class Source(NamedTuple):
    """A tool that writes traces."""

    name: str
    matches: Callable[[Values], bool]
    read: Callable[[Values], Iterable[Entry]]


def calls(request: Any, response: Any, tools: Any = None, **about: Any) -> Iterator[Entry]:
    """A call for each answer in the response."""
    (items, own_tools), answers = request_items(request), response_items(response)
    if not (items and answers):
        reason = NO_ANSWER if items and not response else "a call in an unknown form"
        yield Lost(reason, about["id"])
        return
    # Langfuse's handler for LangChain lists the tools among the messages.
    listed = [one["content"] for one in items if _is_definition(one)]
    prompt = _read([one for one in items if not _is_definition(one)])
    for answer in answers:
        yield Call(prompt, _read(answer), read_tools(own_tools or tools or listed or None), **about)


def first(row: Mapping[str, Any], *names: str) -> Any:
    return next((row[name] for name in names if row.get(name) not in (None, "")), None)


def _is_definition(item: Values) -> bool:
    content = item.get("content")
    is_schema = isinstance(content, dict) and content.keys() & {"function", "input_schema"}
    return item.get("role") == "tool" and "tool_call_id" not in item and bool(is_schema)


def _read(items: list[Any]) -> list[Message]:
    """Ids and the like would keep equal prompts apart."""
    kept: list[Any] = [{k: v for k, v in one.items() if k in _KEPT} for one in read_messages(items)]
    return kept
