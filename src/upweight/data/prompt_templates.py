"""Prompts as text: prompt templates, image marks, and conversations for a reader of plain text."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from upweight.data.lookup import has_column, lookup
from upweight.data.messages import message_text
from upweight.data.records import Example, Prompt
from upweight.errors import UserError

IMAGE_MARK = "<image>"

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


def template_columns(template: str) -> list[str]:
    """The columns that `wrap` fills in."""
    return [name for name in _PLACEHOLDER.findall(template) if name not in ("prompt", "eos")]


def plain_text(prompt: Prompt) -> str:
    """A prompt as one string. A conversation ends where the assistant is to speak."""
    if isinstance(prompt, str):
        return prompt
    turns = [f"{_speaker(message['role'])}: {message_text(message)}" for message in prompt]
    return "\n\n".join([*turns, "Assistant:"])


def _speaker(role: str) -> str:
    return "Human" if role == "user" else role.capitalize()


def wrap(example: Example, template: str, eos: str) -> Prompt:
    """Apply a prompt template to a text prompt, or to a conversation's last user turn."""

    def around(text: str) -> str:
        return fill(template, {**example.columns, "prompt": text, "eos": eos})

    if isinstance(example.prompt, str):
        return around(example.prompt)
    messages = list(example.prompt)
    for index, message in reversed(list(enumerate(messages))):
        if message["role"] == "user":
            messages[index] = {**message, "content": around(message["content"])}
            break
    return messages


def with_image_marks(prompt: Prompt, images: int, reserved: Collection[str]) -> Prompt:
    """One mark for each image: where the text has them, or else before the user's first words.

    Any other mark, and any of the `reserved` tokens, gains a space so that it stays mere text.
    """
    turns: list[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    texts = [turn["content"] for turn in turns]
    is_marked = sum(text.count(IMAGE_MARK) for text in texts) == images
    for token in {*reserved, IMAGE_MARK} - ({IMAGE_MARK} if is_marked else set()):
        texts = [text.replace(token, f"{token[:-1]} {token[-1]}") for text in texts]
    if not is_marked:
        counts = [turn.get("image_count", 0) for turn in turns]
        if sum(counts) != images:
            first = next((i for i, turn in enumerate(turns) if turn["role"] == "user"), 0)
            counts = [images * (place == first) for place in range(len(turns))]
        texts = [IMAGE_MARK * count + text for count, text in zip(counts, texts, strict=True)]
    marked: list[Any] = [{**turn, "content": text} for turn, text in zip(turns, texts, strict=True)]
    return texts[0] if isinstance(prompt, str) else marked


def require_columns(
    examples: Sequence[Example],
    template: str | None = None,
    knowledge: str | None = None,
    breakdown: Sequence[str] = (),
) -> None:
    """Refuse data that lacks a column of --prompt-template, --knowledge-column or --breakdown."""
    for column in breakdown if examples else ():
        if not any(has_column(example.columns, column) for example in examples):
            known = ", ".join(examples[0].columns) or "none"
            raise UserError(f"--breakdown: there is no column {column!r}. Columns: {known}.")
    if template:
        for example in examples:
            wrap(example, template, eos="")
    if knowledge and examples:
        if any(isinstance(lookup(example.columns, knowledge), str) for example in examples):
            return
        known = ", ".join(examples[0].columns) or "none"
        raise UserError(
            f"--knowledge-column: no column {knowledge!r} holds text. Columns: {known}."
        )
