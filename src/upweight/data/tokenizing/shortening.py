"""Making a conversation fit a token limit, without cutting its system prompt or a header."""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

from upweight.data.messages import INSTRUCTING
from upweight.data.prompt_templates import IMAGE_MARK
from upweight.data.tokenizing.template import Messages

_SPACE, _LONGEST_WORD = re.compile(r"\s"), 24


def shortened(messages: Messages, fits: Callable[[Messages], bool]) -> Messages | None:
    """The oldest exchanges go first, then the oldest tool calls, and last the beginnings of what
    the user and the tools said. Images always stay. None if not even that is enough.
    """
    droppable = _droppable(messages)

    def without(count: int) -> Messages:
        return _without(messages, droppable[:count])

    count = bisect_left(range(len(droppable) + 1), True, key=lambda count: fits(without(count)))
    if count <= len(droppable):
        return without(count)
    rest = without(len(droppable))

    def ends(characters: int) -> Messages:
        return [_end_of(message, characters) for message in rest]

    lengths = range(1, max(len(message["content"]) for message in rest))
    longest = bisect_left(lengths, True, key=lambda characters: not fits(ends(characters)))
    return ends(longest) if longest else None


def barest(messages: Messages) -> Messages:
    """The shortest conversation that `shortened` can return."""
    return [_end_of(message, 1) for message in _without(messages, _droppable(messages))]


def _without(messages: Messages, units: list[list[int]]) -> Messages:
    dropped = {place for places in units for place in places}
    return [message for place, message in enumerate(messages) if place not in dropped]


def _droppable(messages: Messages) -> list[list[int]]:
    """The places of turns that can only go together, oldest first."""
    roles = [message["role"] for message in messages]
    asks = [n for n, role in enumerate(roles) if role == "user" and roles[n - 1 : n] != ["user"]]
    last = asks[-1] if asks else 0
    calls = [n for n in range(last, len(roles)) if roles[n] == "assistant"]
    spans = [*pairwise([0, *asks]), *pairwise(calls)]
    units = ([n for n in range(*span) if roles[n] not in INSTRUCTING] for span in spans)
    return [u for u in units if u and not any(IMAGE_MARK in messages[n]["content"] for n in u)]


def _end_of(message: Mapping[str, Any], characters: int) -> Mapping[str, Any]:
    content = message["content"]
    if message["role"] in (*INSTRUCTING, "assistant") or len(content) <= characters:
        return message
    start = len(content) - characters
    if space := _SPACE.search(content, start - 1, start + _LONGEST_WORD):
        start = space.end() if content[space.end() :].strip() else start
    if (split := content.find(IMAGE_MARK, max(start - len(IMAGE_MARK) + 1, 0))) in range(start):
        start = split + len(IMAGE_MARK)
    return {**message, "content": IMAGE_MARK * content[:start].count(IMAGE_MARK) + content[start:]}
