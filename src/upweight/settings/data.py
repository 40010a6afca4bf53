"""How a data file is read."""

from upweight.settings.base import Settings


class ReadSettings(Settings):
    prompt_column: str | None = None
    """The column that holds the prompt, where its name is not a usual one."""
    completion_column: str | None = None
    """The column that holds the answer."""
    reward_column: str | None = None
    """The column that holds the score."""
