"""Anthropic's Messages API, whose blocks hold reasoning, calls and results."""

from upweight.data.dialects import openai
from upweight.data.dialects.turns import Call, PartReader, Transcript, skip
from upweight.data.dialects.unknown import Fields


def _tool_use(part: Fields, transcript: Transcript) -> None:
    part.take("caller")
    transcript.turn.calls.append(Call.of(part.take("name"), part.take("input"), part.take("id")))


def _tool_result(part: Fields, transcript: Transcript) -> None:
    part.take("is_error")
    transcript.result(part.take("tool_use_id"), None, part.take("content"))


def _image(part: Fields, transcript: Transcript) -> None:
    """Also LangChain's, which has the fields of the source in the block itself."""
    source = part.take("source") or part.left
    if data := source.get("data") or source.get("base64"):
        part.left = {"url": f"data:image;base64,{data}"}
    elif source is not part.left:
        part.left = {"url": source.get("url") or source.get("file_id")}
    openai.image(part, transcript)


PARTS: dict[str, PartReader] = {
    "tool_use": _tool_use,
    "tool_result": _tool_result,
    "redacted_thinking": skip,
    "image": _image,
}
