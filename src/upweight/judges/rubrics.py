"""A rubric is plain text. Its lines such as `0.5 neutral: ...` set the scale."""

import re
from dataclasses import dataclass
from importlib.resources import files
from typing import NamedTuple, Self

from upweight.settings.judges import RUBRICS

_LEVEL = re.compile(r"^[ \t]*(-?\d+(?:\.\d+)?)(?: ([^\W\d_]+))?:", re.MULTILINE)


class Level(NamedTuple):
    score: float
    label: str
    """Its word, or else its number."""


@dataclass(frozen=True, slots=True)
class Scale:
    levels: list[Level]
    """Lowest first."""

    @classmethod
    def of(cls, rubric: str) -> Self:
        """From 0 to 1, unless the rubric describes at least two levels."""
        labels = {float(number): word or number for number, word in _LEVEL.findall(rubric)}
        if len(labels) < 2:
            labels = {0.0: "bad", 1.0: "good"}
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


def rubric_text(rubric: str) -> str:
    """A shipped rubric's name becomes its text."""
    if rubric in RUBRICS:
        rubric = (files(__package__) / "shipped" / f"{rubric}.txt").read_text(encoding="utf-8")
    return rubric.strip()
