"""OpenAI's Responses API, whose items are messages, reasoning, calls and their outputs."""

from upweight.data.dialects import openai
from upweight.data.dialects.openai import HARMLESS, AddContent, text_of_pieces
from upweight.data.dialects.turns import FINISH_KEYS, Call, PartReader, Transcript, Turn, flaw_of
from upweight.data.dialects.unknown import Fields

_ITEMS = ("message", "reasoning", "function_call", "function_call_output")
PARTS: dict[str, PartReader] = {
    **dict.fromkeys(("input_text", "output_text"), openai.PARTS["text"]),
    "input_image": openai.image,
}


def matches(item: Fields) -> bool:
    return item.left.get("type") in _ITEMS


def read(item: Fields, transcript: Transcript, add: AddContent) -> None:
    kind, flaw = (
        item.take("type"),
        max(flaw_of(item.take(name)) for name in ("status", *FINISH_KEYS)),
    )
    if kind == "function_call_output":
        transcript.open("tool").call_id = item.take("call_id")
        add(item.take("output"), transcript)
    elif kind == "reasoning":
        turn = transcript.turn if _only_thinks(transcript.turn) else transcript.open("assistant")
        content, summary = item.take("content"), item.take("summary")
        turn.think(text_of_pieces(content or summary))
    elif kind == "function_call":
        call = Call.of(item.take("name"), item.take("arguments"), item.take("call_id"))
        transcript.assistant().calls.append(call)
    else:
        _message(item, transcript, add)
    transcript.turn.flaw = transcript.turn.flaw or flaw
    item.finish({*HARMLESS, "encrypted_content", "phase"})


def _only_thinks(turn: Turn) -> bool:
    return turn.role == "assistant" and turn.text is None and not turn.calls


def _message(item: Fields, transcript: Transcript, add: AddContent) -> None:
    """Anthropic's whole reply has this type too."""
    if item.left.get("role") == "assistant" and _only_thinks(transcript.turn):
        item.take("role")  # The reasoning before it belongs to it.
        add(item.take("content"), transcript)
    else:
        item.take("id", "phase")
        openai.read(item, transcript, add)
        item.left.clear()
