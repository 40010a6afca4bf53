"""Speakers' names, and conversations that are written as text."""

import os
import re
from typing import Any, cast

from upweight.data.cells import structure, text
from upweight.data.records import Message, Prompt
from upweight.data.rows import CellError, quote

_ROLES = dict.fromkeys(("gpt", "bot", "model", "ai", "chatbot", "chatgpt"), "assistant")
_ROLES |= {"human": "user", "prompter": "user"}
_ROLES |= dict.fromkeys(("function", "observation", "tool_response", "function_response"), "tool")
_ROLES |= {"ipython": "tool"}
_PRO_TURN = re.compile(r"<\|(prompter|assistant)\|>(.*)", re.DOTALL)
_TRANSCRIPT_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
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
