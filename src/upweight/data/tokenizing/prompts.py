"""Prompts as text: prompt templates, chat templates, and conversations without either."""

import inspect
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from upweight.data.records import Example, Message, Prompt
from upweight.errors import UserError

log = logging.getLogger(__name__)

IMAGE_MARK = "<image>"

_TEMPLATE_FAULTS = (TemplateError, TypeError, ArithmeticError, RecursionError, MemoryError)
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
    turns = [f"{_speaker(message['role'])}: {message['content']}" for message in prompt]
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


class ChatTemplate:
    """The tokenizer's chat template, or the user's Jinja source."""

    def __init__(self, tokenizer: Any, override: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._source = override
        self._reserved = {
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            *tokenizer.special_tokens_map,
            *("messages", "conversations", "self"),
        }

    def render(self, messages: Sequence[Message], columns: Mapping[str, Any]) -> str:
        """The conversation up to where the assistant speaks, with the columns as variables."""
        variables = {name: value for name, value in columns.items() if self._passes(name, value)}
        try:
            return self._apply(messages, add_generation_prompt=True, **variables)
        except (*_TEMPLATE_FAULTS, ValueError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise UserError(
                f"The chat template failed on a conversation with the turns [{roles}]: {error}. "
                "Mend the data, or give a --chat-template that accepts it."
            ) from error

    def around_answer(self) -> tuple[str, str]:
        """The whitespace that the template puts before an answer, and all that it puts after."""
        answer = "UPWEIGHT_ANSWER"
        question: Message = {"role": "user", "content": "?"}
        try:
            prompt = self._apply([question], add_generation_prompt=True)
            whole = self._apply([question, {"role": "assistant", "content": answer}])
        except _TEMPLATE_FAULTS as error:
            log.warning(
                "Cannot tell how the chat template ends an answer (%s), so answers end with EOS.",
                error,
            )
            return "", ""
        before, _, after = whole.partition(answer)
        gap = before.removeprefix(prompt)
        return gap if gap.isspace() else "", after

    def _passes(self, name: str, value: Any) -> bool:
        """Whether a column can be a variable without changing how the template is called."""
        if name in ("tools", "documents"):
            return isinstance(value, list) and all(isinstance(item, dict) for item in value)
        return name not in self._reserved

    def _apply(self, messages: Sequence[Message], **variables: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), chat_template=self._source, tokenize=False, **variables
            )
        except TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}). "
                "Mend it and pass it as --chat-template."
            ) from error


class PartsTemplate(ChatTemplate):
    """A vision-language model's template, which takes each turn as a list of texts and images."""

    def _apply(self, messages: Sequence[Message], **variables: Any) -> str:
        turns: list[Any] = [{**turn, "content": _parts(turn["content"])} for turn in messages]
        return super()._apply(turns, **variables)


def _parts(content: str) -> list[dict[str, str]]:
    pieces = [piece for piece in re.split(f"({IMAGE_MARK})", content) if piece] or [""]
    return [{"type": "image"} if p == IMAGE_MARK else {"type": "text", "text": p} for p in pieces]
