"""Conversations in their usual spellings, as lists of messages."""

import os
import re
from typing import Any, cast

from upweight.data.cells import structure, text
from upweight.data.records import Message, Prompt
from upweight.data.rows import CellError, quote

_ROLES = dict.fromkeys(("gpt", "bot", "model", "ai", "chatbot", "chatgpt"), "assistant")
_ROLES |= {"human": "user", "prompter": "user"}
_PRO_TURN = re.compile(r"<\|(prompter|assistant)\|>(.*)", re.DOTALL)
_TRANSCRIPT_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_ASSISTANT_TURN = "\n\nAssistant:"


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def is_transcript(value: Any) -> bool:
    """Whether this is a dialogue in one string, as in Anthropic's hh-rlhf."""
    return isinstance(value, str) and value.lstrip()[:6] == "Human:" and _ASSISTANT_TURN in value


def take_images(prompt: Prompt) -> tuple[Prompt, list[Any]]:
    """The prompt as text alone, and the parts that held its images or stood for them."""
    if isinstance(prompt, str) or not any("images" in message for message in prompt):
        return prompt, []
    messages: list[dict[str, Any]] = [dict(message) for message in prompt]
    several_turns = sum(message["role"] == "user" for message in prompt) > 1
    parts = []
    for message in messages:
        own = message.pop("images", [])
        parts += own
        if own and several_turns:
            message["image_count"] = len(own)
    return cast(list[Message], messages), parts


def split_texts(chosen: str, rejected: str) -> tuple[Prompt, str, str]:
    """The prompt that two whole texts begin with, and the answer in each."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (texts, not paths)
    if is_transcript(shared):
        # An answer can hold the marker too, so look only where the two still agree.
        cut = shared.rindex(_ASSISTANT_TURN)
        start = cut + len(_ASSISTANT_TURN)
        return transcript_turns(shared[:cut]), chosen[start:].strip(), rejected[start:].strip()
    cut = max(shared.rfind(" "), shared.rfind("\n"))
    if cut <= 0:
        raise CellError(
            "the two answers do not begin with a shared prompt, and no column has a usual name "
            "for one. Name it with --prompt-column."
        )
    return shared[:cut], chosen[cut:], rejected[cut:]


def transcript_turns(transcript: str) -> list[Message]:
    _, *parts = _TRANSCRIPT_TURN.split(transcript)
    return [_turn(*turn) for turn in zip(parts[::2], map(str.strip, parts[1::2]), strict=True)]


def read_pro_prefix(value: Any) -> Prompt:
    """PRO stores the turns once for each answer. As published, the first copy is the prompt."""
    turns = structure(value)
    if isinstance(turns, list) and turns and isinstance(turns[0], list):
        turns = turns[0]
    if not isinstance(turns, list):
        raise CellError(f"expected a list of turns, not {quote(value)}.")
    messages = []
    for turn in turns:
        match = _PRO_TURN.match(text(turn))
        if not match:
            raise CellError(f"{quote(turn)} must begin with <|prompter|> or <|assistant|>.")
        messages.append(_turn(match[1], match[2]))
    return messages[:-1] if messages[-1:] == [_turn("assistant", "")] else messages


def standard_role(speaker: str) -> str:
    role = speaker.strip().lower()
    return _ROLES.get(role, role)


def _turn(speaker: str, content: str) -> Message:
    return Message(role=standard_role(speaker), content=content)


def read_message(fields: dict[str, Any]) -> Message:
    """Split the `content` into its text and its `images`."""
    content, images = fields.get("content"), fields.get("images") or []
    images = [*images] if isinstance(images, list) else [images]
    if isinstance(content, list):
        images += filter(_is_image, content)
        content = [part for part in content if not _is_image(part)]
    # Chat templates may use the other fields, such as a name or tool calls.
    others = {k: v for k, v in (fields | {"images": images}).items() if v not in (None, [])}
    said = {"role": fields["role"], "content": content_text(content)}
    return cast(Message, said | others | said)


def _is_image(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return part.get("type") in _IMAGE_PARTS or (not part.get("type") and bool(part.get("image")))


def content_text(content: Any) -> str:
    """The text of a message's content, which may be a list of parts."""
    if not isinstance(content, list):
        return "" if content is None else text(content)
    return "".join(map(_part_text, content))


def _part_text(part: Any) -> str:
    if isinstance(part, dict):
        keys = ("text", "value", "content") if part.get("type") == "text" else ("text",)
        for key in keys:
            if part.get(key) is not None:
                return text(part[key])
    raise CellError(f"only text and images can be read from a message, not {quote(part)}.")
