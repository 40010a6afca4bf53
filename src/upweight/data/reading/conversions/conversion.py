"""What a converter is."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

Values = dict[str, Any]
Converted = Iterable[Values | str]
"""The rows that one row becomes. A string is the reason for leaving one out."""
Convert = Callable[[Values], Converted]


@dataclass(frozen=True)
class Conversion:
    """How to convert each row of a file."""

    name: str
    """What the file holds, as in "Label Studio tasks"."""
    convert: Convert
    uses: str = ""
    """The column of verdicts that it removes, which --reward-column may have named."""


def without(values: Values, *names: str) -> Values:
    return {name: value for name, value in values.items() if name not in names}


def renamed(old: str, new: str) -> Convert:
    return lambda row: [without(row, old) | {new: row[old]}]
