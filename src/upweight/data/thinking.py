"""Telling a reasoning model's thinking from its final answer."""

import re
from typing import NamedTuple

_HEADER = r"(?:(?:(?!<\|message\|>).){0,200}<\|message\|>)?"
_OPENING = (
    r"<(?:think|thinking|seed:think)>|\[THINK\]|<\|START_THINKING\|>|<\|channel>(?:thought\b)?"
    # In gpt-oss's format, every channel but the final one is work on the way to the answer.
    rf"|<\|channel\|>(?!final){_HEADER}|<\|content_thinking\|>"
)
_CLOSING = (
    r"</(?:think|thinking|seed:think)>|\[/THINK\]|<\|END_THINKING\|>|<channel\|>"
    rf"|<\|channel\|>final{_HEADER}|<\|content_text\|>"
)
_FRAMING = (
    r"<\|start\|>assistant|<\|(?:end|return|(?:START|END)_RESPONSE|message_model|end_message)\|>"
)
_MARKER = re.compile(f"({_OPENING})|({_CLOSING})|{_FRAMING}")
_ENDS_OPEN = re.compile(rf"(?:{_OPENING})\s*\Z")


class SplitAnswer(NamedTuple):
    """A model's text in two parts, each without markers or surrounding whitespace."""

    thinking: str
    answer: str
    unclosed: bool
    """Whether the text ends within its thinking, as it does when it is cut off there."""


def split_thinking(text: str, opened: bool = False) -> SplitAnswer:
    """`opened` says that the prompt opened a thinking block, so the text begins within it.

    A closing marker that nothing opened shows the same, and ends the thinking too.
    """
    thinking: list[str] = []
    answer: list[str] = []
    inside, start = opened, 0
    for marker in _MARKER.finditer(text):
        (thinking if inside else answer).append(text[start : marker.start()])
        start, (opens, closes) = marker.end(), marker.groups()
        if closes and not inside:
            thinking, answer = thinking + answer, []
        if opens or closes:
            inside = bool(opens)
    (thinking if inside else answer).append(text[start:])
    thoughts = "\n".join(filter(None, map(str.strip, thinking)))
    return SplitAnswer(thoughts, "".join(answer).strip(), inside)


def is_marker(token: str) -> bool:
    """Whether a model writes it within its turn, around its thinking or its answer."""
    return bool(_MARKER.fullmatch(token))


def opens_thinking(prompt: str) -> bool:
    """Whether a rendered prompt ends by opening a thinking block, as DeepSeek-R1's does."""
    return bool(_ENDS_OPEN.search(prompt[-256:]))
