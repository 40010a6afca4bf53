"""LangChain's messages: serialised, from `messages_to_dict`, or dumped field by field."""

from upweight.data.dialects import openai
from upweight.data.dialects.openai import HARMLESS, AddContent
from upweight.data.dialects.turns import FAILED, FINISH_KEYS, PartReader, Transcript, flaw_of
from upweight.data.dialects.unknown import Fields

_ROLES = {
    "human": "user",
    "ai": "assistant",
    "system": "system",
    "tool": "tool",
    "function": "tool",
}


def matches(item: Fields) -> bool:
    return "kwargs" in item or ("role" not in item and _role(item.left.get("type")) is not None)


def read(item: Fields, transcript: Transcript, add: AddContent) -> None:
    is_wrapped = "kwargs" in item or "data" in item
    kind = item.left["id"][-1] if "kwargs" in item else item.take("type")
    message = Fields(item.take("kwargs", "data"), "a LangChain message") if is_wrapped else item
    extra = Fields(message.take("additional_kwargs") or {}, "a message's additional_kwargs")
    turn = transcript.open(message.take("role") or _role(kind) or "user")
    turn.think(extra.take("reasoning_content"))
    add(message.take("content"), transcript)
    # The same calls may stand in the content, and as the provider gave them.
    parsed, raw = message.take("tool_calls"), extra.take("tool_calls", "function_call")
    turn.calls = openai.read_calls(parsed or raw) if parsed or raw else turn.calls
    if refusal := extra.take("refusal"):
        turn.say(refusal)
    turn.call_id = message.take("tool_call_id")
    turn.others |= {"name": name} if (name := message.take("name")) else {}
    reason = Fields(message.take("response_metadata") or {}, "metadata").take(
        *FINISH_KEYS, "status"
    )
    turn.flaw = FAILED if message.take("invalid_tool_calls") else flaw_of(reason)
    extra.finish(["parsed"])
    message.finish({*HARMLESS, "usage_metadata", "example", "artifact", "tool_call_chunks"})


def _role(kind: object) -> str | None:
    return _ROLES.get(str(kind).removesuffix("Chunk").removesuffix("Message").lower())


def _tool_call(part: Fields, transcript: Transcript) -> None:
    """OpenTelemetry's part has this type too."""
    part.take("extras")
    transcript.turn.calls.append(openai.read_call(part.left))
    part.left.clear()


PARTS: dict[str, PartReader] = {"tool_call": _tool_call}
