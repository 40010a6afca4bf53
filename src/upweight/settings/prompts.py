"""How text becomes tokens."""

import json
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, JsonValue, PositiveInt, field_validator

from upweight.errors import UserError
from upweight.runtime.text import read_text
from upweight.settings.base import Location, Settings

USUAL_PROMPT_TOKENS = 512
USUAL_COMPLETION_TOKENS = 128
FITTED_KEYS = frozenset(
    {"chat", "chat_template_date", "max_prompt_tokens", "max_completion_tokens"}
)
"""Where these are left unset, a command settles them from its data and its model."""


def _as_mapping(given: Any) -> Any:
    """From NAME=VALUE words, or from a JSON object."""
    if not isinstance(given, str | list | tuple):
        return given
    found: dict[str, Any] = {}
    for word in map(str, [given] if isinstance(given, str) else given):
        name, equals, value = word.partition("=")
        if isinstance(whole := _from_json(word), dict):
            found |= whole
        elif equals and name.isidentifier():
            found[name] = _from_json(value.lower() if value in ("True", "False") else value)
        else:
            raise ValueError(f"write NAME=VALUE, as in enable_thinking=false, not {word!r}.")
    return found


def _from_json(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text


TemplateArguments = Annotated[dict[str, JsonValue], BeforeValidator(_as_mapping)]


class TemplateSettings(Settings):
    """What the policy's chat template and a local judge's both take."""

    chat_template_kwargs: TemplateArguments = {}
    """Arguments for the chat template, such as enable_thinking=false. A row's own column wins.
    A local judge's template gets them too."""


class PromptSettings(TemplateSettings):
    """How a prompt and its answer become tokens."""

    prompt_template: str | None = None
    """Wraps each prompt, as in 'Question: {prompt} Answer:'. Takes any {column}, and {eos}."""
    chat: bool | None = None
    """Send plain-text prompts through the chat template too, as one user message. Default: yes
    for a model that was trained here on chats, and for an instruction-tuned one."""
    chat_template: Location | None = None
    """A Jinja chat template, or a file that holds one, to use in place of the tokenizer's."""
    chat_template_date: date | None = None
    """The date that a chat template writes, as YYYY-MM-DD. Default: the day that a run began."""
    turns: Literal["all", "last"] | None = None
    """The assistant turns to train. Default: the last of a scored conversation, or else all."""
    max_prompt_tokens: PositiveInt | None = None
    """Longer chats lose their oldest turns, and texts their beginning. Default: fits the data."""
    max_completion_tokens: PositiveInt | None = None
    """Longer answers lose their end, and generation stops here. Default: fits the data."""
    max_image_size: PositiveInt | None = None
    """Pixels on an image's longer side, for a vision-language model. Default: its processor's."""

    @property
    def prompt_limit(self) -> int:
        """`max_prompt_tokens`, or the usual limit where no data has set it."""
        return self.max_prompt_tokens or USUAL_PROMPT_TOKENS

    @property
    def completion_limit(self) -> int:
        return self.max_completion_tokens or USUAL_COMPLETION_TOKENS

    @field_validator("chat_template")
    @classmethod
    def _as_source(cls, given: str | None) -> str | None:
        """A file is read now, so that the run and its model no longer depend on it."""
        if given is None or _is_jinja(given):
            return given
        try:
            source = read_text(Path(given).expanduser())
        except UserError as error:
            raise ValueError(f"give Jinja source, or a UTF-8 file of it. {error}") from None
        if not _is_jinja(source):
            raise ValueError(f"{given} holds no Jinja template.")
        return source


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
