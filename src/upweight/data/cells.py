"""Single values as people write them: text, scores, yes or no, and lists inside a cell."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self

from upweight.data.rows import CellError, quote

_YES = "true yes y up thumbsup upvote like liked good positive 👍"
_NO = "false no n down thumbsdown downvote dislike disliked bad negative 👎"
_VERDICTS = dict.fromkeys(_YES.split(), True) | dict.fromkeys(_NO.split(), False)
_DECORATION = re.compile("[\\s_:\\-\ufe0f\U0001f3fb-\U0001f3ff]")  # as in :thumbs_up:, skin tones
_UNSCORED = {"", "null", "none", "na", "n/a"}
_STARS = re.compile("[★⭐]*☆*")
_WITH_POINT = re.compile(r"[+-]?([1-9]\d{0,2}([, ']\d{3})+|\d*)(\.\d*)?(e[+-]?\d+)?")
_WITH_COMMA = re.compile(r"[+-]?([1-9]\d{0,2}([. ']\d{3})+|\d*)(,\d+)?(e[+-]?\d+)?")
_OBJECT = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_SPEAKER = re.compile(r"""["'](role|from)["']\s*:""")
_SAID = {"content", "value", "parts", "tool_calls", "function_call"}
_MAX_NUMBER_CHARS = 400
_MAX_LITERAL_CHARS = 1_000_000  # Python's parser needs far more memory than JSON's


def text(value: Any) -> str:
    """A prompt or an answer, exactly as written."""
    if isinstance(value, str):
        if not value.isascii() and (half := re.search("[\ud800-\udfff]", value)):
            raise CellError(f"{quote(half[0])} is half of a character. Mend or remove it.")
        return value
    if isinstance(value, float) and not math.isfinite(value):
        raise CellError(f"{value} is not text. Write null where it is missing.")
    if isinstance(value, int | float):
        return json.dumps(value)
    raise CellError(f"expected text or chat messages, not {quote(value)}.")


def structure(value: Any) -> Any:
    """A list or mapping, also where a table holds it as JSON or as Python prints it."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        try:
            return json.loads(value)
        except ValueError:
            return ast.literal_eval(value.strip()[:_MAX_LITERAL_CHARS])
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise CellError(f"{quote(value)} is not valid JSON. Mend it.") from None


def structure_or_text(value: Any) -> Any:
    """Like `structure`, but text that only begins like a list or a mapping stays text."""
    try:
        return structure(value)
    except CellError:
        return value


def messages_or_text(cell: str) -> Any:
    """A table's cell stays text, unless it spells out a chat message or a list of them."""
    if not (_OBJECT.match(cell) and _SPEAKER.search(cell)):
        return cell
    value = structure_or_text(cell)
    first = value[0] if isinstance(value, list) else value
    if not isinstance(first, dict) or _SAID.isdisjoint(first):
        return cell
    is_message = (
        first.get("role") in ("assistant", "user")
        if first is value
        else first.keys() & {"role", "from"}
    )
    return value if is_message else cell


def is_list(value: Any) -> bool:
    return isinstance(structure_or_text(value), list)


def is_unscored(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _UNSCORED)


def is_blank(value: Any) -> bool:
    """Also NaN, and what people type into a cell that has nothing to hold, such as a dash."""
    word = str(value).strip().lower()
    return is_unscored(value) or word in ("nan", "nat") or not any(map(str.isalnum, word))


def verdict(value: Any) -> bool | None:
    """True or False for any spelling of yes and no, 1 and 0 included. Otherwise None."""
    if isinstance(value, str):
        if re.fullmatch(r"[01]([.,]0)?", value.strip()):
            return value.strip()[0] == "1"
        return _VERDICTS.get(_DECORATION.sub("", value).lower())
    return bool(value) if value in (0, 1) else None


@dataclass(frozen=True)
class ScoreReader:
    """Reads scores. Only numbers such as 1,234 and 1.234 depend on the decimal mark."""

    stated_mark: str | None = None
    saw_decimal_comma: bool = False

    @classmethod
    def fit(cls, samples: Iterable[Any], stated_mark: str | None) -> Self:
        readings = (_readings(sample) for sample in samples if isinstance(sample, str))
        return cls(stated_mark, any(found.keys() == {"comma"} for found in readings))

    def __call__(self, value: Any) -> float | None:
        if is_unscored(value):
            return None
        if isinstance(value, str):
            number = self._from_text(value)
        elif isinstance(value, int | float | Decimal):
            number = value if isinstance(value, float) else float(Decimal(value))
        else:
            advice = " Name one with --reward-column COLUMN.KEY." * isinstance(value, dict)
            raise CellError(f"expected one score, not {quote(value)}.{advice}")
        if not math.isfinite(number):
            raise CellError(
                f"the score is {quote(value)}, which is not a finite number. "
                "Mend it, or leave it empty (null in JSON) if the answer has no score."
            )
        return number

    def _from_text(self, value: str) -> float:
        readings = _readings(value)
        if len(set(readings.values())) > 1:
            return readings[self._mark(value, readings)]
        if readings:
            return next(iter(readings.values()))
        if (yes := verdict(value)) is not None:
            return float(yes)
        if (stars := _DECORATION.sub("", value)) and _STARS.fullmatch(stars):
            return float(len(stars.rstrip("☆")))
        if value.strip().lower().lstrip("+-") in ("nan", "inf", "infinity"):
            return math.nan
        raise CellError(
            f"{quote(value)} is not a score. Write a number, yes or no, or thumbs; leave it "
            "empty if the answer has none; or name another column with --reward-column."
        )

    def _mark(self, value: str, readings: dict[str, float]) -> str:
        if self.stated_mark:
            return self.stated_mark
        if ("," in value) == self.saw_decimal_comma:
            return "comma" if self.saw_decimal_comma else "point"
        raise CellError(
            f"{quote(value)} could be {readings['point']:g} or {readings['comma']:g}. "
            "Give --decimal-mark point for the first, or --decimal-mark comma for the second."
        )


def _readings(value: str) -> dict[str, float]:
    """The number that `value` spells under each decimal mark with which it spells one."""
    if len(value) > _MAX_NUMBER_CHARS:
        return {}
    value = unicodedata.normalize("NFKC", value).replace("\N{MINUS SIGN}", "-").strip().lower()
    value = value.removesuffix("stars").removesuffix("star").rstrip()
    exponent = "e-2" if value.endswith("%") and "e" not in value else ""
    value = value[:-1].rstrip() + exponent if exponent else value
    if not re.match(r"[+-]?[.,]?\d", value):
        return {}
    readings = {}
    if _WITH_POINT.fullmatch(value):
        readings["point"] = float(re.sub("[, ']", "", value))
    if _WITH_COMMA.fullmatch(value):
        readings["comma"] = float(re.sub("[. ']", "", value).replace(",", "."))
    return readings


def mostly_scores(values: Sequence[Any]) -> bool:
    readable = 0
    for value in values:
        with suppress(CellError):
            readable += is_score(value)
    return readable * 2 > len(values)


def is_score(value: Any) -> bool:
    """NaN counts, so that it is refused later and does not hide its column now."""
    return isinstance(value, float) or ScoreReader("point")(value) is not None
