"""Prompts as text: templates, and conversations for models without a chat template."""

import re
from collections.abc import Mapping
from typing import Any

from upweight.data.records import Prompt
from upweight.errors import UserError

# Not str.format, which would follow attributes and trip over JSON in a template.
_PLACEHOLDER = re.compile(r"\{([^\W\d]\w*)\}")


def fill(template: str, values: Mapping[str, Any]) -> str:
    """Replace each {name}. Other braces, and all braces within the values, stay as they are."""

    def look_up(placeholder: re.Match[str]) -> str:
        if placeholder[1] not in values:
            known = ", ".join(f"{{{name}}}" for name in values) or "none"
            raise UserError(
                f"The template {template!r} asks for {placeholder[0]}, which the data lacks. "
                f"Placeholders that it can use: {known}."
            )
        value = values[placeholder[1]]
        return "" if value is None else str(value)

    return _PLACEHOLDER.sub(look_up, template)


def plain_text(prompt: Prompt) -> str:
    """A prompt as one string. A conversation ends where the assistant is to speak."""
    if isinstance(prompt, str):
        return prompt
    turns = [f"{_speaker(message['role'])}: {message['content']}" for message in prompt]
    return "\n\n".join([*turns, "Assistant:"])


def _speaker(role: str) -> str:
    return "Human" if role == "user" else role.capitalize()
