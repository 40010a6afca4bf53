"""Gemini's parts, which are named by their key, in camel case or with underscores."""

from upweight.data.dialects.turns import Call, PartReader, Transcript
from upweight.data.dialects.unknown import Fields
from upweight.data.rows import CellError, quote

_WRAPPERS = (["output"], ["result"])
"""A response must be an object, so a plain one is put under one of these keys."""


def _text(part: Fields, transcript: Transcript) -> None:
    turn = transcript.speaking()
    (turn.think if part.take("thought") else turn.say)(part.take("text"))


def _call(part: Fields, transcript: Transcript) -> None:
    call = Fields(part.take("functionCall", "function_call"), "a functionCall")
    transcript.turn.calls.append(Call.of(call.take("name"), call.take("args"), call.take("id")))
    call.finish()


def _response(part: Fields, transcript: Transcript) -> None:
    given = Fields(part.take("functionResponse", "function_response"), "a functionResponse")
    if isinstance(output := given.take("response"), dict) and list(output) in _WRAPPERS:
        [output] = output.values()
    transcript.result(given.take("id"), given.take("name"), output)
    given.finish()


def _media(part: Fields, transcript: Transcript) -> None:
    media = Fields(part.take("inlineData", "inline_data", "fileData", "file_data"), "a file")
    if not str(kind := media.take("mimeType", "mime_type")).startswith("image/"):
        raise CellError(f"only text and images can be read from a message, not {quote(kind)}.")
    source = media.take("fileUri", "file_uri") or f"data:{kind};base64,{media.take('data')}"
    transcript.turn.images.append({"type": "image", "url": source})


KEYED_PARTS: dict[str, PartReader] = {
    "text": _text,
    **dict.fromkeys(("functionCall", "function_call"), _call),
    **dict.fromkeys(("functionResponse", "function_response"), _response),
    **dict.fromkeys(("inlineData", "inline_data", "fileData", "file_data"), _media),
}
