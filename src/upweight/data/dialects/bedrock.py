"""Amazon Bedrock's Converse API, whose blocks are named by their key. Its text is Gemini's."""

from upweight.data.dialects import openai
from upweight.data.dialects.turns import Call, PartReader, Transcript, as_text, skip
from upweight.data.dialects.unknown import Fields


def _tool_use(part: Fields, transcript: Transcript) -> None:
    use = Fields(part.take("toolUse"), "a toolUse")
    transcript.turn.calls.append(
        Call.of(use.take("name"), use.take("input"), use.take("toolUseId"))
    )
    use.finish(["type"])


def _tool_result(part: Fields, transcript: Transcript) -> None:
    result = Fields(part.take("toolResult"), "a toolResult")
    transcript.result(result.take("toolUseId"), None, result.take("content"))
    result.finish(["status", "type"])


def _reasoning(part: Fields, transcript: Transcript) -> None:
    content = Fields(part.take("reasoningContent"), "a reasoningContent")
    transcript.turn.think(openai.text_of_pieces(content.take("reasoningText")))
    content.finish(["redactedContent"])


def _image(part: Fields, transcript: Transcript) -> None:
    """transformers' own untyped part has a path here."""
    image = part.left["image"]
    if isinstance(image, dict) and isinstance(source := image.get("source"), dict):
        part.left = {"bytes": source.get("bytes") or str(source)}
    openai.image(part, transcript)


KEYED_PARTS: dict[str, PartReader] = {
    "toolUse": _tool_use,
    "toolResult": _tool_result,
    "reasoningContent": _reasoning,
    "json": lambda part, transcript: transcript.turn.say(as_text(part.take("json"))),
    "image": _image,
    "cachePoint": skip,
}
