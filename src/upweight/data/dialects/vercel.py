"""The Vercel AI SDK's model messages, and its UI messages, whose tool parts hold their results."""

from upweight.data.dialects import openai
from upweight.data.dialects.turns import Call, PartReader, Transcript
from upweight.data.dialects.unknown import Fields, note
from upweight.data.rows import CellError, quote

_OUTPUTS = ("text", "json", "error-text", "error-json", "content")


def _call(part: Fields, transcript: Transcript) -> None:
    call = Call.of(part.take("toolName"), part.take("input", "args"), part.take("toolCallId"))
    transcript.turn.calls.append(call)


def _result(part: Fields, transcript: Transcript) -> None:
    if isinstance(output := part.take("output", "result"), dict) and output.get("type") in _OUTPUTS:
        output = output.get("value")
    transcript.result(part.take("toolCallId"), part.take("toolName"), output)


def tool_part(part: Fields, transcript: Transcript, kind: str = "") -> None:
    """Its `kind` is tool-NAME, unless it has a toolName."""
    name = part.take("toolName") or kind.removeprefix("tool-")
    call = Call.of(name, part.take("input", "args"), part.take("toolCallId"))
    transcript.turn.calls.append(call)
    if (output := part.take("output", "result", "errorText")) is not None:
        transcript.result(call.id, name, output)


def _invocation(part: Fields, transcript: Transcript) -> None:
    tool_part(inner := Fields(part.take("toolInvocation"), "a toolInvocation"), transcript)
    inner.finish(["state", "step"])


def _step(part: Fields, transcript: Transcript) -> None:
    if not transcript.turn.is_empty:
        transcript.open("assistant")


def _file(part: Fields, transcript: Transcript) -> None:
    if not str(kind := part.take("mediaType", "mimeType")).startswith("image/"):
        raise CellError(f"only text and images can be read from a message, not {quote(kind)}.")
    part.left = {"url": part.take("url", "data")}
    openai.image(part, transcript)


def for_display(part: Fields, transcript: Transcript) -> None:
    """The SDK sends these to no model."""
    note("a message has a source or data part, which is not read")
    part.left.clear()


PARTS: dict[str, PartReader] = {
    "tool-call": _call,
    "tool-result": _result,
    "tool-invocation": _invocation,
    "dynamic-tool": tool_part,
    "step-start": _step,
    "file": _file,
    **dict.fromkeys(("source", "source-url", "source-document"), for_display),
}


def reader_of(kind: str) -> PartReader | None:
    """For the types that hold a name."""
    if kind.startswith("tool-"):
        return lambda part, transcript: tool_part(part, transcript, kind)
    return for_display if kind.startswith("data-") else None
