"""Refusing a rubric whose scale may be misread: if 1 to 5 is read as 0 to 1, the worst gets 1."""

import re

from upweight.errors import UserError
from upweight.judges.rubrics import NUMBER, Scale, level_labels, named_range

_WORDS = "zero one two three four five six seven eight nine ten".split()  # noqa: SIM905
_COUNT = rf"(?:\d+(?:[.,]\d+)*|\b(?:{'|'.join(_WORDS)})\b)"
_UNITS = (
    "word|sentence|paragraph|line|character|letter|token|page|step|item|bullet|example|digit"
    "|decimal|second|minute|hour|day|week|month|year|dollar|euro|time|reason|source|question|emoji"
)
_NO_SCORES = re.compile(
    rf"^[ \t#*(-]*\d+[.)]\**\s|\b(?:{_UNITS}|part|age|rule)s? {_COUNT}(?:(?:-| to | and ){_COUNT})?"
    rf"|[$€£]{_COUNT}|{_COUNT}(?:(?: ?[-\u2013] ?| to | and | or ){_COUNT})?(?: (?!for|if)\w+)??"
    rf"[ -](?:{_UNITS})s?\b",
    re.MULTILINE,
)
"""A list's numbering, and numbers of things, as in "step 2" or "3 to 5 short sentences"."""
_NUMBER = re.compile(rf"(?<![a-z\d.]){NUMBER}(?![a-z\d])")
_SCORING = r"\b(?:(?:rat|scor|grad)(?:es?|ed|ings?)|marks?|scale|award|assign|give)\b"
_ABOVE_ONE = rf"(?:[2-9]|[1-9]\d|100|{'|'.join(_WORDS[2:])}|a hundred)"
_SCALE_PHRASE = re.compile(
    rf"\b{_ABOVE_ONE}[ -](?:stars?|points?|marks?|smileys?|level)\b|\blikert\b|\bas a percent"
    rf"|\b(?:zero|one) (?:\([^()]*\) )?(?:to|through|and) {_ABOVE_ONE}\b|\bout of (?:five|ten)\b"
    rf"|{_SCORING}[^.\n]*(?<![\w.,]){_ABOVE_ONE}(?: ?(?:$|[^\w\s.,-]|[.,](?!\d))| (?:for|if|is)\b)",
    re.MULTILINE,
)
_LEVEL_START = re.compile(
    rf"^[ \t]*(?:[-*•] +)?\**(?:{NUMBER} ?[-\u2013] ?)?({NUMBER})(?![.)\d])[^:=\n]*[:=]", re.M
)


def require_clear_scale(rubric: str, name: str, higher_is_better: bool) -> None:
    scale, text = Scale.of(rubric), rubric.lower()
    if misfit := _misfit(text, scale):
        raise UserError(
            f"The rubric of {name} would be scored {scale}, but its {misfit!r} suggests another "
            "scale. State the one that you mean, as in 'Use a scale from 1 to 5.' or 'Use a scale "
            "from 0 to 1.', or begin each level's line as in '5 great:'."
        )
    if higher_is_better and _is_reversed(text, scale):
        raise UserError(
            f"In the rubric of {name}, a lower score seems to be the better one. "
            "Turn its scale round, since training favours high scores."
        )


def _misfit(text: str, scale: Scale) -> str | None:
    """The part of the rubric that does not fit the scale."""
    named = named_range(text)
    if level_labels(text):
        ends = [*(named or ()), *map(float, _LEVEL_START.findall(_NO_SCORES.sub(" ", text)))]
        return next((f"{end:g}" for end in ends if not scale.low <= end <= scale.high), None)
    if named:
        return None
    text = _NO_SCORES.sub(" ", text)
    if phrase := _SCALE_PHRASE.search(text):
        return phrase[0][-60:]
    # In any language, a scale names its low end and a number beyond 0 to 1.
    numbers = [number for number in map(float, _NUMBER.findall(text)) if abs(number) <= 100]
    if numbers and min(numbers) <= 1 and (min(numbers) < 0 or max(numbers) > 1):
        return f"{min(numbers):g} ... {max(numbers):g}"
    return None


def _is_reversed(text: str, scale: Scale) -> bool:
    link = r"[ (:=*-]+(?:(?:is|being|means|for) )?(?:the )?"
    signs = (
        rf"(?<![\d.-]){scale.low:g}{link}(?:best|excellent|perfect|very good)\b",
        rf"(?<![\d.-]){scale.high:g}{link}(?:worst|terrible|very (?:bad|poor))\b",
        r"\blower(?: \w+)? (?:is|are|means|the) better\b",
    )
    return any(re.search(sign, text) for sign in signs)
