"""A list of messages in any dialect, or in a mix of them."""

from typing import Any, cast

from upweight.data import cells
from upweight.data.chats import standard_role
from upweight.data.dialects import (
    anthropic,
    bedrock,
    gemini,
    langchain,
    openai,
    otel,
    responses,
    sharegpt,
    vercel,
)
from upweight.data.dialects.turns import PartReader, Transcript, as_text
from upweight.data.dialects.unknown import Fields
from upweight.data.records import Message
from upweight.data.rows import CellError, quote

_PLAIN = ({"role", "content"}, {"from", "value"})
_SAID = {"content", "value", "parts", "tool_calls", "function_call", "refusal"}
_OWN_SHAPES = (langchain, responses, sharegpt)
_PARTS = (
    openai.PARTS | responses.PARTS | anthropic.PARTS | langchain.PARTS | vercel.PARTS | otel.PARTS
)
_KEYED_PARTS = gemini.KEYED_PARTS | bedrock.KEYED_PARTS
_HARMLESS = openai.HARMLESS | {
    *("citations", "signature", "thoughtSignature", "thought_signature", "extras", "closed"),
    *("state", "providerExecuted", "callProviderMetadata", "title", "isError"),
}


def read_messages(items: list[Any]) -> list[Message]:
    if None not in (plain := list(map(_plain_message, items))):  # the usual case, and quicker
        return cast(list[Message], plain)
    transcript = Transcript(_add_result)
    for item in items:
        fields = Fields(item, "a chat message")
        dialect = next((one for one in _OWN_SHAPES if one.matches(fields)), openai)
        speaker = fields.left.get("role") or fields.left.get("from")
        if dialect in (openai, sharegpt) and (
            not isinstance(speaker, str) or _SAID.isdisjoint(item)
        ):
            raise CellError(f"a chat message needs a 'role' and a 'content', unlike {quote(item)}.")
        dialect.read(fields, transcript, _add)
    return transcript.messages()


def content_text(content: Any) -> str:
    """The text of a message's content, which may be a list of parts."""
    [message] = read_messages([{"role": "system", "content": content}])
    if "images" in message:
        raise CellError(f"only text can be read here, not {quote(content)}.")
    return message["content"]


def _plain_message(item: Any) -> Message | None:
    """The message, if it is only a usual role and a text."""
    if not isinstance(item, dict) or item.keys() not in _PLAIN:
        return None
    speaker, content = item.get("role", item.get("from")), item.get("content", item.get("value"))
    if speaker in ("system", "user", "human", "assistant", "gpt") and isinstance(content, str):
        return Message(role=standard_role(speaker), content=cells.text(content))
    return None


def _add(content: Any, transcript: Transcript) -> None:
    if transcript.turn.role == "tool":
        _add_result(content, transcript)
    elif isinstance(content, list):
        _add_parts(content, transcript)
    elif content is not None:
        transcript.turn.say(content)


def _add_result(output: Any, transcript: Transcript) -> None:
    """A tool may return a list of parts, or any JSON."""
    if output and isinstance(output, list) and all(map(_is_part, output)):
        _add_parts(output, transcript)
    else:
        transcript.turn.say(as_text(output))


def _add_parts(parts: list[Any], transcript: Transcript) -> None:
    for given in parts:
        if isinstance(given, str):
            transcript.speaking().say(given)
            continue
        if not (reader := _reader_of(given)):
            raise CellError(f"only text and images can be read from a message, not {quote(given)}.")
        part = Fields(given, "a part of a message")
        part.take("type")
        reader(part, transcript)
        part.finish(_HARMLESS)


def _reader_of(part: Any) -> PartReader | None:
    if not isinstance(part, dict):
        return None
    if isinstance(kind := part.get("type"), str) and kind:
        return _PARTS.get(kind) or vercel.reader_of(kind)
    return next((read for key, read in _KEYED_PARTS.items() if part.get(key) is not None), None)


def _is_part(item: Any) -> bool:
    """Data may have a `text` or a `type` too, so an untyped part must have nothing else."""
    if not _reader_of(item):
        return False
    given = [key for key, value in item.items() if value is not None]
    return item.get("type") not in (None, "file", "source") or len(given) == 1
