"""What an assistant's message holds: reasoning, text and tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

INSTRUCTING = ("system", "developer")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
SCORE_FIELDS = ("reward", "score", "rating")
THINK_START, THINK_END = "<think>", "</think>"

# The opening tag is optional, since a template may have written it into the prompt.
_INLINE = re.compile(f"(?:\\s*{THINK_START})?(.*?){THINK_END}\\s*(.*)", re.DOTALL)


def reasoning_field(message: Mapping[str, Any]) -> str:
    fields = (message.get(name) for name in REASONING_FIELDS)
    return next((text.strip() for text in fields if isinstance(text, str) and text.strip()), "")


def split_reasoning(message: Mapping[str, Any]) -> tuple[str, str]:
    """The reasoning, from a field or from <think> tags, and the content without it."""
    content = message["content"]
    if reasoning := reasoning_field(message):
        return reasoning, content
    inline = _INLINE.match(content) if THINK_END in content else None
    return (inline[1].strip(), inline[2]) if inline else ("", content)


def message_text(message: Mapping[str, Any]) -> str:
    """The content, then a line of JSON for each tool call: a message for a reader of text."""
    if not (calls := message.get("tool_calls")):
        return str(message["content"])
    lines = [json.dumps(c.get("function", c), ensure_ascii=False, default=str) for c in calls]
    return "\n".join(filter(None, [message["content"], *lines]))


def trainable(messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """The places of the assistant's turns, but for those of weight 0."""
    return [
        place
        for place, message in enumerate(messages)
        if message["role"] == "assistant" and message.get("weight", 1)
    ]


def is_schema_list(value: Any) -> bool:
    """Whether a `tools` or `documents` column holds what a chat template expects there."""
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
