"""A rubric is plain text. Lines such as `0.5 neutral: ...`, or a range in it, set the scale."""

import re
from dataclasses import dataclass
from importlib.resources import files
from typing import NamedTuple, Self

from upweight.settings.judges import RUBRICS

NUMBER = r"-?\d+(?:\.\d+)?"
_GLOSS = r"(?: ?\([^()\n]*\))?"
_RANGE = re.compile(
    rf"(?<![\w.,$-])(?:from |(?P<between>between ))?(?P<first>{NUMBER}){_GLOSS}"
    r"(?: to |-to-| through | ?[-\u2013\u2014] ?|(?(between) and |(?!)))"
    rf"(?P<last>{NUMBER})(?![.,]?\d){_GLOSS}"
    rf"|(?<!\d )\bout of (?P<top>{NUMBER})(?![.,]?\d)"
)
_SCORING = re.compile(r"\b(?:(?:rat|scor|grad)(?:es?|ed|ings?)|scale|marks?|judge|give|assign)\b")
_SCALE_BEFORE = re.compile(r"\bscale(?: of|:)? \(?$")
_SCALE_AFTER = re.compile(r"[ -](?:point |rating |likert )?scale\b")
_NUMBERED = re.compile(r"\b(?:step|line|item|question|part|page|age)[sd]? $")
# Any other word after a range may be what it counts, as in "from 2 to 30 minutes".
_COUNTS_NOTHING = re.compile(
    r" *(?:$|[^\w -]|- )| (?:for|on|in|by|with|as|to|and|or|where|how|whether|based|according"
    r"|depending|using|considering|regarding|overall|inclusive|only|please|points|stars|marks)\b"
)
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


def named_range(rubric: str) -> tuple[float, float] | None:
    """The ends of the range that is most likely the scale. The first wins a tie."""
    found = _ranges(rubric)
    sure = [match for match in found if _evidence(match, is_alone=len(found) == 1) >= 2]
    return _ends(max(sure, key=_evidence)) if sure else None


def _ranges(rubric: str) -> list[re.Match[str]]:
    """Every range of two numbers, each matched within its own sentence."""
    sentences = re.split(r"(?<=[.?!])\s|\n", re.sub(r"[*_`]", "", rubric.lower()))
    return [
        match
        for sentence in sentences
        for match in _RANGE.finditer(" ".join(sentence.split()))
        if len({*_ends(match)}) == 2
    ]


def _ends(match: re.Match[str]) -> tuple[float, float]:
    low, high = sorted((float(match["first"] or 0), float(match["last"] or match["top"])))
    return low, high


def _evidence(match: re.Match[str], is_alone: bool = True) -> int:
    """How many signs there are that a range is a scale."""
    before, after = match.string[: match.start()], match.string[match.end() :]
    if _SCALE_BEFORE.search(before) or _SCALE_AFTER.match(after):
        return 4
    low, is_introduced = _ends(match)[0], match[0][0].isalpha()
    if low > 10 or _NUMBERED.search(before) or not _COUNTS_NOTHING.match(after):
        return 0
    if not (is_introduced or is_alone):  # It may be a band, as in "1-3 for poor, 4-7 for fair".
        return 0
    return match[0].startswith(("from", "between")) + (low <= 1) + bool(_SCORING.search(before))


def rubric_text(rubric: str) -> str:
    """A shipped rubric's name becomes its text."""
    if rubric in RUBRICS:
        rubric = (files(__package__) / "shipped" / f"{rubric}.txt").read_text(encoding="utf-8")
    return rubric.strip()
