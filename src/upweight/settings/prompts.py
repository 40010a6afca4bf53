"""How text becomes tokens."""

from pathlib import Path

from pydantic import PositiveInt, field_validator

from upweight.errors import UserError
from upweight.runtime.text import read_text
from upweight.settings.base import Location, Settings


class PromptSettings(Settings):
    prompt_template: str | None = None
    """Wraps each prompt, as in 'Question: {prompt} Answer:'. Takes any {column}, and {eos}."""
    chat: bool = False
    """Send plain-text prompts through the chat template too, as one user message."""
    chat_template: Location | None = None
    """A Jinja chat template, or a file that holds one, to use in place of the tokenizer's."""
    max_prompt_tokens: PositiveInt = 512
    """Longer prompts lose their beginning."""
    max_completion_tokens: PositiveInt = 128
    """Longer answers lose their end, and generation stops here."""
    max_image_size: PositiveInt | None = None
    """Pixels on an image's longer side, for a vision-language model. Default: its processor's."""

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
