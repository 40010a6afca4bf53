"""A rubric is plain text. Its lines such as `0.5 neutral: ...` set the scale."""

import re
from dataclasses import dataclass
from importlib.resources import files
from typing import NamedTuple, Self

from upweight.judges.ranges import NUMBER, named_range
from upweight.settings.judges import RUBRICS

_LABEL = r"([^\W\d_]+(?:[ -][^\W\d_]+){0,2})"
_LEVEL = re.compile(
    rf"^[ \t]*(?:[-*•] +)?\**({NUMBER})(?: \(?{_LABEL}\)?)?\**(?::| ?= | - )", re.MULTILINE
)


class Level(NamedTuple):
    """One step of a rubric's scale."""

    score: float
    label: str
    """Its words, or else its number."""


@dataclass(frozen=True, slots=True)
class Scale:
    """The scores that a rubric allows, and their mapping to the range from 0 to 1."""

    levels: list[Level]
    """Lowest first."""

    @classmethod
    def of(cls, rubric: str) -> Self:
        """Its levels, or else a range that it names, or else from 0 to 1."""
        if not (labels := level_labels(rubric)):
            low, high = named_range(rubric) or (0.0, 1.0)
            labels = {low: "bad", high: "good"}
        return cls(sorted(Level(*level) for level in labels.items()))

    @property
    def low(self) -> float:
        return self.levels[0].score

    @property
    def high(self) -> float:
        return self.levels[-1].score

    def to_unit(self, score: float) -> float:
        return (score - self.low) / (self.high - self.low)

    def from_unit(self, share: float) -> float:
        return min(self.high, self.low + share * (self.high - self.low))

    def __str__(self) -> str:
        return f"from {self.low:g} to {self.high:g}"


def level_labels(rubric: str) -> dict[float, str]:
    """By score. Empty unless there are at least two levels."""
    labels = {float(number): word or number for number, word in _LEVEL.findall(rubric)}
    return labels if len(labels) > 1 else {}


def rubric_text(rubric: str) -> str:
    """A shipped rubric's name becomes its text."""
    if rubric in RUBRICS:
        rubric = (files(__package__) / "shipped" / f"{rubric}.txt").read_text(encoding="utf-8")
    return rubric.strip()
