"""How a data file is read."""

from typing import Literal

from pydantic import field_validator

from upweight.settings.base import Settings, Several


class DateSettings(Settings):
    """For commands that learn from ratings."""

    date_column: str | None = None
    """The column that dates each rating, so that newer ones win a conflict. `none` ignores it."""


class ReadSettings(Settings):
    """Which columns to read, and how the file is written."""

    prompt_column: str | None = None
    """The prompt's column, where its name is not a usual one. Dots reach into nested fields."""
    completion_column: str | None = None
    """The column that holds the answer."""
    reward_column: str | None = None
    """The column that holds the score. `none` reads the answers without one."""
    chosen_column: str | None = None
    """The column that holds the better answer of a pair."""
    rejected_column: str | None = None
    """The column that holds the worse answer of a pair."""
    corrected_column: str | None = None
    """The column that holds an edited answer, which counts as the better. `none` leaves it out."""
    system_column: str | None = None
    """The column that holds the system prompt. `none` leaves it out."""
    history_column: str | None = None
    """The column that holds the turns before the prompt. `none` leaves them out."""
    context_column: str | None = None
    """The column that holds a passage to put before the prompt. `none` leaves it out, and also
    any column of an input, a document or choices."""
    image_column: str | None = None
    """The column that holds a prompt's images. `none` reads the text alone."""
    text_column: str | None = None
    """The column of plain text to model whole, without a prompt. Default for sft: a lone `text`."""
    column_names: Several[str] = []
    """For a table without a header: the names of its columns, in order."""
    encoding: str | None = None
    """The data's text encoding, such as cp1251. Default: detected."""
    decimal_mark: Literal["point", "comma"] | None = None
    """Settles whether a score written 1,234 is above a thousand (point) or below two (comma)."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError(f"{name!r} is not an encoding such as cp1251 or shift_jis.") from None
        return name
