"""How text becomes tokens."""

from pydantic import PositiveInt

from upweight.settings.base import Settings


class PromptSettings(Settings):
    prompt_template: str | None = None
    """Wraps each prompt, as in 'Question: {prompt} Answer:'. Takes any {column}, and {eos}."""
    chat: bool = False
    """Send plain-text prompts through the chat template too, as one user message."""
    chat_template: str | None = None
    """A Jinja chat template, or a file that holds one, to use in place of the tokenizer's."""
    max_prompt_tokens: PositiveInt = 512
    """Longer prompts lose their beginning."""
    max_completion_tokens: PositiveInt = 128
    """Longer answers lose their end, and generation stops here."""
