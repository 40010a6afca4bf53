"""A response template for transformers' parser, inferred from how a chat template writes calls."""

import re
from collections.abc import Callable, Mapping, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

from upweight.data.messages import THINK_END, THINK_START

NAME = "UPWEIGHT_NAME"
ARGUMENTS = {"UPWEIGHT_A": "UPWEIGHT_X", "UPWEIGHT_B": "UPWEIGHT_Y"}

WriteCalls = Callable[[Sequence[Mapping[str, Any]]], str]
"""The text of a turn that calls NAME once with each of these arguments, without its end token."""

_OBJECT = r'\{\s*"UPWEIGHT_A".*?"UPWEIGHT_Y"\s*\}'
_WHOLE_CALL = re.compile(rf'(?<=\S)\s*\{{\s*"name":\s*"{NAME}",\s*"arguments":\s*{_OBJECT}\s*\}}')
_BARE_KEYS = re.compile(r"\{UPWEIGHT_A:(.+?)UPWEIGHT_X(.+?),UPWEIGHT_B:.*?\}")
_PYTHON_LIST = re.compile(rf"\[{NAME}\(.*?\)\]")
_TAGGED = re.compile(r"(.*?)UPWEIGHT_A(.*?)(\s*)UPWEIGHT_X.*UPWEIGHT_Y(\s*)(.*)", re.DOTALL)
_PIECE = re.compile(r"<[^<>\s]*>|\w+|.", re.DOTALL)
_TAG = re.compile(r"<[^<>\s=]+|\[/?[A-Z_]+\]")
_BY_NAME = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_AS_IT_IS = {"type": "function", "function": "{content}"}


class _Body(NamedTuple):
    """The part of a call that one of transformers' content parsers reads, and how."""

    text: str
    field: dict[str, Any]
    begins: str = ""


def response_template(calls: Mapping[str, Any] | None, thinks: bool) -> dict[str, Any]:
    """For text, with this field of `calls` and with any reasoning between think tags."""
    fields: dict[str, Any] = {
        "content": {"repeats": True, "join": "", "content_args": {"strip": False}}
    }
    if calls:
        fields["tool_calls"] = calls
    if thinks:
        fields["reasoning_content"] = {"open": THINK_START, "close": THINK_END}
    # Of the prompt, only a thinking block that it leaves open belongs to the turn.
    anchor = rf"(?={THINK_START}\s*\Z)|(?<!{THINK_START}\s*)\Z"
    return {"start_anchor_pattern": anchor, "fields": fields}


def calls_field(write: WriteCalls, ends: Sequence[str]) -> dict[str, Any] | None:
    """`ends` are the tokens at which the model stops. None if the form is an unknown one."""
    one = write([ARGUMENTS])
    if NAME not in one or not (body := _body(one, write([{}]))):
        return None
    head, _, tail = one.partition(body.text)
    end = "|".join([*map(re.escape, ends), r"\Z"])
    opens = [_pattern(head) + body.begins]
    # Without a tag of its own, the end of a call could as well be part of its arguments.
    closes = [_pattern(tail) + ("" if _TAG.search(tail) else f"(?={end})")]
    if len(parts := write([ARGUMENTS] * 2).split(body.text)) == 3 and parts[1].strip():
        opens.append(_pattern(parts[1]) + body.begins)
        closes.insert(0, f"(?={_pattern(parts[1], named=False)}{body.begins})")
    calls = {"open_pattern": "|".join(opens), "close_pattern": "|".join(closes), "repeats": True}
    return calls | body.field


def call_opening(write: WriteCalls) -> str:
    """What a call begins with. Where that is left over as text, the call was malformed."""
    head = write([ARGUMENTS]).partition(NAME)[0]
    return tag[0] if (tag := _TAG.search(head)) else head.strip()


def _body(one: str, without_arguments: str) -> _Body | None:
    if found := _WHOLE_CALL.search(one):
        return _Body(found[0], {"content": "json", "transform": _AS_IT_IS})
    if found := re.search(_OBJECT, one, re.DOTALL):
        return _Body(found[0], {"content": "json", "transform": _BY_NAME}, r"(?=\{)")
    if found := _BARE_KEYS.search(one):
        dialect = {"unquoted_keys": True, "string_delims": [[found[1], found[2]]]}
        field = {"content": "json", "content_args": dialect, "transform": _BY_NAME}
        return _Body(found[0], field, r"(?=\{)")
    if found := _PYTHON_LIST.search(one):
        each = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
        listed = {"transform": each, "transform_each": True, "repeats": False}
        return _Body(found[0], {"content": "python-call-list", **listed})
    return _tagged_arguments(one, without_arguments)


def _tagged_arguments(one: str, without_arguments: str) -> _Body | None:
    """Each argument between tags. They are what a call has beyond one without arguments."""
    full, bare = (_PIECE.findall(text.partition(NAME)[2]) for text in (one, without_arguments))
    before = len(commonprefix([full, bare]))  # noqa: RUF071
    after = len(commonprefix([full[before:][::-1], bare[before:][::-1]]))  # noqa: RUF071
    text = "".join(full[before : len(full) - after])
    if not (found := _TAGGED.fullmatch(text)):
        return None
    opening, between, lead, trail, closing = found.groups()
    # Only the template's own whitespace is left off a value, which may be indented code.
    pattern = (
        rf"{_tokens(opening)}\s*(?P<key>[\w.-]+)\s*{_tokens(between)}(?:{lead})?"
        rf"(?P<value>.*?)(?:{trail})?{_tokens(closing)}"
    )
    field = {"content": "xml-inline", "content_args": {"tag_pattern": pattern}}
    return _Body(text, field | {"transform": _BY_NAME})


def _pattern(text: str, named: bool = True) -> str:
    name = r"(?P<name>[\w.-]+)" if named else r"[\w.-]+"
    return rf"\s*{_tokens(text)}\s*".replace(NAME, name)


def _tokens(text: str) -> str:
    """With any whitespace between its parts, and any word for an id or a value's type."""
    pieces = re.findall(r"\w+|\S", text)
    return r"\s*".join(
        r"\w+" if re.search(r"\d|^true$", piece) else re.escape(piece) for piece in pieces
    )
