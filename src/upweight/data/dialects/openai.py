"""OpenAI's Chat Completions, with what transformers and open servers add to it.

The other dialects' messages mostly differ only in their parts, and so come through here too.
"""

from collections.abc import Callable
from typing import Any

from upweight.data import cells
from upweight.data.chats import standard_role
from upweight.data.dialects.turns import (
    FINISH_KEYS,
    FLAW,
    Call,
    PartReader,
    Transcript,
    Turn,
    flaw_of,
)
from upweight.data.dialects.unknown import Fields
from upweight.data.messages import REASONING_FIELDS, SCORE_FIELDS
from upweight.data.rows import CellError, quote

AddContent = Callable[[Any, Transcript], None]

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_WEIGHTS = ("weight", "loss_weight", "train", "training", "loss", "loss_mask", "step_loss_mask")
_UNCLEAR = {
    **dict.fromkeys(("mask", "masked"), "may mean to train the turn or to skip it"),
    **dict.fromkeys(("train_detail", "training_detail"), "trains a part of a turn"),
}
_FOR_TEMPLATES = ("name", "image_count", *REASONING_FIELDS, *SCORE_FIELDS)
HARMLESS = frozenset(
    {"id", "message_id", "index", "type", "status", "timestamp", "time", "created_at", "createdAt"}
    | {"model", "usage", "metadata", "annotations", "logprobs", "stop_sequence", "cache_control"}
    | {"providerOptions", "providerMetadata", "provider_specific_fields", "reasoning_details"}
)
"""Keys of a message or a part that say nothing of what a model read or wrote."""


def read(message: Fields, transcript: Transcript, add: AddContent) -> None:
    turn = transcript.open(standard_role(message.take("role")))
    # Where there are both, the content only repeats the parts' text.
    content, parts = message.take("content"), message.take("parts")
    add(parts or content, transcript)
    if refusal := message.take("refusal"):
        turn.say(refusal)
    for name in REASONING_FIELDS:
        if isinstance(message.left.get(name), list):
            turn.think(text_of_pieces(message.take(name)))
    calls = cells.structure(message.take("tool_calls", "function_call"))
    turn.calls += read_calls(calls) if calls else []
    images = message.take("images") or []
    turn.images[:0] = images if isinstance(images, list) else [images]
    turn.call_id = message.take("tool_call_id")
    turn.others |= {"name": name} if (name := message.take("tool_name")) else {}
    # An answer in several steps ends, and is rated, in its last.
    last = transcript.turn
    last.flaw = message.take(FLAW) or flaw_of(message.take(*FINISH_KEYS))
    read_marks(message, last)
    if last.text is None and any(message.left.get(name) for name in REASONING_FIELDS):
        last.text = ""
    message.finish({*HARMLESS, *_FOR_TEMPLATES}, fate="only a chat template may read")
    last.others |= {key: value for key, value in message.left.items() if value != []}


def read_calls(given: Any) -> list[Call]:
    return [
        read_call(cells.structure(one)) for one in (given if isinstance(given, list) else [given])
    ]


def read_call(given: Any) -> Call:
    call = Fields(given, "a tool call")
    inner = call.take("function")
    function = Fields(inner, "a tool call") if inner else call
    if "name" not in function:
        raise CellError(f"a tool call needs a 'name' and 'arguments', unlike {quote(given)}.")
    name, arguments, call_id = function.take("name"), function.take(*_ARGUMENTS), call.take("id")
    for part in (call, function):
        if arguments is None and (others := part.unknown(HARMLESS)):
            raise CellError(f"a tool call has {quote(others[0])} and no 'arguments'. Rename it.")
        part.finish(HARMLESS)
    return Call.of(name, arguments, call_id)


def text_of_pieces(value: Any) -> str:
    """Reasoning may be a text, or a list of texts or of parts that hold one."""
    if isinstance(value, list):
        return "\n".join(map(text_of_pieces, value))
    return cells.text(value.get("text", value) if isinstance(value, dict) else value or "")


def read_marks(message: Fields, turn: Turn) -> None:
    for name in _WEIGHTS:
        if name == "loss" and cells.verdict(message.left.get(name)) is None:
            continue  # It is a measurement.
        if (weight := message.take(name)) is None or turn.role != "assistant":
            continue
        if (is_trained := cells.verdict(weight)) is None:
            raise CellError(
                f"a turn's {name!r} must be 0 or 1, not {quote(weight)}. "
                "To rate a turn, give it a 'reward'."
            )
        turn.is_trained &= is_trained
    for name, meaning in _UNCLEAR.items():
        if message.take(name) not in (None, []) and turn.role == "assistant":
            raise CellError(f"a turn's {name!r} {meaning}. Give whole turns a 'weight' of 0 or 1.")


def _text(part: Fields, transcript: Transcript) -> None:
    if (text := part.take("text", "value", "content", "refusal")) is None:
        raise CellError(f"a part of the type 'text' has no text: {quote(part.left)}.")
    transcript.speaking().say(text)


def _reasoning(part: Fields, transcript: Transcript) -> None:
    pieces = part.take("thinking", "reasoning", "text", "content", "summary")
    transcript.speaking().think(text_of_pieces(pieces))


def image(part: Fields, transcript: Transcript) -> None:
    transcript.turn.images.append({"type": "image", **part.left})
    part.left.clear()


PARTS: dict[str, PartReader] = {
    **dict.fromkeys(("text", "refusal"), _text),
    **dict.fromkeys(("thinking", "reasoning"), _reasoning),
    **dict.fromkeys(("image", "image_url"), image),
}
