"""The parts of OpenTelemetry's `gen_ai` messages that no other dialect has."""

from upweight.data.dialects import openai
from upweight.data.dialects.turns import PartReader, Transcript
from upweight.data.dialects.unknown import Fields
from upweight.data.rows import CellError, quote


def _response(part: Fields, transcript: Transcript) -> None:
    transcript.result(part.take("id"), part.take("name"), part.take("response", "result"))


def _media(part: Fields, transcript: Transcript) -> None:
    if (kind := part.take("modality")) != "image":
        raise CellError(f"only text and images can be read from a message, not {quote(kind)}.")
    part.left = {"url": part.take("uri") or f"data:image;base64,{part.take('content')}"}
    openai.image(part, transcript)


PARTS: dict[str, PartReader] = {"tool_call_response": _response, "blob": _media, "uri": _media}
