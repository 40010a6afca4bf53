"""Two answers in columns such as `response_a` and `response_b`, and a verdict on them."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from upweight.data.cells import ScoreReader, is_unscored, structure, verdict
from upweight.data.columns import NAMES, all_columns, named, plain
from upweight.data.reading.conversions.conversion import Conversion, Converted, Values, without
from upweight.data.rows import CellError, Row, quote
from upweight.settings.data import ReadSettings

_STEMS = "conversation response completion answer output reply generation summary human_ref"
_SIDES = (("a", "b"), ("0", "1"), ("1", "2"), ("left", "right"))
_SIGNED = ("overall_preference", "preference_strength")  # HelpSteer's: below 0, the first is better
_VERDICTS = (
    *("winner", "winner_model_a", "better_response_id", "safer_response_id", *_SIGNED),
    *("preference", "preferred", "choice", "selected", "better", "best", "vote", "label", "labels"),
)
_TIE = re.compile(r"(tie|draw|equal|same|both|neither)(?![a-z]).*")

log = logging.getLogger(__name__)


def find_side_by_side(sample: Sequence[Row], settings: ReadSettings) -> Conversion | None:
    columns = all_columns(sample)
    if named(columns, NAMES["chosen"]) and named(columns, NAMES["rejected"]):
        return None
    found = ((sides, _both(columns, [stem], sides)) for stem in _STEMS.split() for sides in _SIDES)
    if not (first := next(((sides, both) for sides, both in found if both), None)):
        return None
    sides, answers = first
    flagged = settings.reward_column
    verdicts = named(columns, [plain(flagged)] if flagged else _VERDICTS)
    has_one_answer = named(columns, NAMES["completion"])
    scores = _both(columns, ["reward", "score", "rating"], sides)
    has_third = any(
        _both(columns, [plain(answers[0])[:-1]], (sides[1], c)) for c in "23c" if c not in sides
    )
    if has_one_answer or has_third or not (verdicts or scores):
        log.warning(
            f"{sample[0].where}: the answers in {answers} are not read. To compare the two, name "
            "the column that says which is better with --reward-column, or give --chosen-column "
            "and --rejected-column."
        )
        return None
    if verdicts[1:]:
        log.warning(
            f"Of the columns {verdicts}, the first picks the better answer. See --reward-column."
        )
    pair = _Pair(sides, answers, verdicts[0] if verdicts else "", scores)
    basis = repr(pair.verdict) if verdicts else f"the scores in {scores}"
    return Conversion(
        f"two answers, in {answers}, compared by {basis}", pair.convert, uses=pair.verdict
    )


@dataclass(frozen=True)
class _Pair:
    """The columns of a comparison."""

    sides: Sequence[str]
    """The endings that tell the two apart."""
    answers: Sequence[str]
    verdict: str
    scores: Sequence[str]

    def convert(self, row: Values) -> Converted:
        answers = [row[column] for column in self.answers]
        others = without(row, *self.answers)
        if plain(self.verdict) == "winner_model_a" and str(row.get("prompt")).startswith("["):
            asked = structure(others.pop("prompt"))
            answers = [_conversation(asked, structure(turns)) for turns in answers]
        if not self.verdict:
            rewards = [row.get(column) for column in self.scores]
            yield without(others, *self.scores) | {"completions": answers, "rewards": rewards}
        elif is_unscored(row.get(self.verdict)):
            yield "no verdict"
        elif (better := self._better(row)) is None:
            yield "a tie"
        else:
            pair = {"chosen": answers[better], "rejected": answers[1 - better]}
            yield without(others, self.verdict) | pair

    def _better(self, row: Values) -> int | None:
        name, value = plain(self.verdict), row[self.verdict]
        if name in _SIGNED:
            strength = ScoreReader()(value)
            return int(strength > 0) if strength else None
        if name == "winner_model_a":
            return 0 if verdict(value) else 1 if verdict(row["winner_model_b"]) else None
        if plain(self.answers[0]) == "human_ref_a" and verdict(value) is not None:  # SHP
            return 0 if verdict(value) else 1
        word = plain(str(value)).removesuffix(".0")
        for place, side in enumerate(self.sides):
            spellings = (side, ("left", "right")[place], ("first", "second")[place])
            if word in spellings or re.fullmatch(
                f"(model_?|{plain(self.answers[place]).removesuffix(side)}){side}", word
            ):
                return place
            if value == row.get(f"model_{side}") != row.get(f"model_{self.sides[1 - place]}"):
                return place
        if _TIE.fullmatch(word):
            return None
        raise CellError(
            f"{self.verdict!r} is {quote(value)}, which names neither of {self.answers}. "
            f"Write {self.sides[0]}, {self.sides[1]} or tie."
        )


def _both(columns: Sequence[str], stems: Sequence[str], sides: Sequence[str]) -> list[str]:
    """The two columns that have one of these stems and each an ending, if there are both."""
    found = [
        named(columns, [stem + gap + side for stem in stems for gap in ("_", "")]) for side in sides
    ]
    return [names[0] for names in found] if all(found) else []


def _conversation(asked: list[Any], answered: list[Any]) -> list[Values] | None:
    """Some of Arena's files keep the turns of each speaker in a list. One may be null."""
    if None in answered:
        return None
    turns = (turn for both in zip(asked, answered, strict=True) for turn in both)
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
