"""Finding the number that a text gives as its answer, in prose or in LaTeX."""

import re
import unicodedata
from fractions import Fraction
from typing import Any

Value = Fraction | str
r"""A rational number, or the text of anything else, such as 3\sqrt{2}, without its spaces."""

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff\uac00-\ud7af"
"""Thai, Lao, Burmese, Khmer, Japanese, Chinese and Korean, for a character class."""

_BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_ATOM = rf"""(?:
      (?: \d+ (?:,\d{{3}}(?!\d))* (?:\.\d+)? | (?<![\w.]) \.\d+ ) (?:[eE][-+]?\d+)?
    | \\frac {_BRACES} {_BRACES}
    | (?:\\sqrt|√) (?:\[\d+\])? (?: {_BRACES} | \(\d+\) | \d+ )
    | \\pi\b | π
)"""
_TIMES_TEN = r"\ ?(?:\\times|\\cdot|[\u00d7x*])\ ?(?=10\^)"
_TERM = re.compile(
    rf"""
    (?: (?<![\w)}}]) - )?  # After a word or a digit, a hyphen is a dash or a subtraction.
    {_ATOM}
    (?: (?: \ ?/\ ? | \^-? | {_TIMES_TEN} | \ (?=\d+/\d) | \ ?(?=[\\√π]) ) {_ATOM} | \^{_BRACES} )*
    """,
    re.VERBOSE,
)
_DECIMAL = r"-?\d*\.?\d+(?:[eE][-+]?\d{1,3})?"
_RATIONAL = re.compile(
    rf"(?P<minus>-?) ?(?:(?P<whole>\d+) +(?=\d+ ?/))?(?P<top>{_DECIMAL})"
    rf"(?: ?/ ?(?P<bottom>{_DECIMAL})|\^(?P<power>-?\d{{1,3}}))?"
)
_LONGEST_RATIONAL = 400

_BOX = re.compile(rf"\\(?:boxed|fbox) ?({_BRACES})")
# GSM8K's ####, up to the number. A Markdown heading such as `#### Step 1` does not match.
_MARKER = re.compile(
    r"####\s*(?:[^A-Za-z\n#]*=|[^\d\n#]*(?:[:=]|\bis\b))?(?:[ *$€£]|\\\()*+"
    r"(?!\d+[.):][ *]+[^\W\d].*\n\s*\S)"
)
_UNIT_POWER = re.compile(r"(?<=[^\W\d]{2})\}?\^\{?-?\d\}?|(?<=\bm)\}?\^\{?-?\d\}?")
_WORD = re.compile(r"(?<![\\\w])[^\W\d_π]{2}|\n")
_DECORATION = re.compile(r"\\(?:text\w*|math\w+|mbox)\b|\^\{?\\circ|\\[%()\[\]]")
# \0 stands for the number. A letter beside it is a variable, unless it is a unit such as m or g.
_ALGEBRA = re.compile(r"[-+<>^\\]|[A-Za-z]\0|\0[a-fi-kn-rt-z]\b")

_ENVIRONMENT = re.compile(r"\\begin\{(\w+\*?)\}.*\\end\{\1\}", re.DOTALL)
# Not in a list such as 3,4,5, nor in a pair such as (3,5). 1,250 is over a thousand.
_DECIMAL_COMMA = re.compile(
    r"""(?<![\d.,(\[]) (?<![(\[]-)
    (?: (?: [1-9]\d{0,2} (?:\.\d{3})+ | 0 ) ,\d+ | \d+ , (?:\d\d?|\d{4,})
      | [1-9]\d{0,2} (?:\.\d{3}){2,} )
    (?!\d|[.,]\d|[)\]])""",
    re.VERBOSE,
)

_SPELLINGS: list[tuple[str, Any]] = [
    (r"[\u2212\u2013\uff0d]", "-"),
    (r"(?<=\d)[\uff0e\u066b](?=\d)", "."),
    (r"(?<=\d)[\u066c'\u2019](?=\d{3}(?!\d))", ""),
    (r"\b\d\d?(?:,\d\d)+,\d{3}(?!\d)", lambda lakhs: lakhs[0].replace(",", "")),
    # These scripts put no space between a word and a number.
    (rf"(?<=[{UNSPACED}])(?=[-\d$\\])|(?<=[\d$}}])(?=[{UNSPACED}\u3002\u0964\uff0c])", " "),
    (r"(?<=\d)(?:\{,\}|\\[, ;]|[\u2009\u202f\u00a0])(?=\d{3}(?!\d))", ""),
    (
        r"(?<![\d.,/])[1-9]\d{0,2}(?: \d{3})+(?![\d/]|-\w)",
        lambda spaced: spaced[0].replace(" ", ""),
    ),
    (r"\{,\}", "."),  # Before anything but three digits, it is a decimal comma.
    (r"</?answer>", " "),
    (r"(?<!\\)\\!|\\(?:left|right)\b|\\(?=\$)", ""),
    (r"(?<!\\)\\[, ;]", " "),
    (r"-[$€£](?=\d)", "-"),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"\\sqrt ?(\d)", r"\\sqrt{\1}"),
]


def final_number(text: str, decimal_commas: bool = True) -> Value | None:
    """The answer that the text marks as final, or else its last number."""
    text = respelt(tagged_answer(text))
    text = with_decimal_points(text) if decimal_commas else text
    if (stated := stated_answer(text)) is None:
        terms = _TERM.findall(_UNIT_POWER.sub("", text))
        return _value(terms[-1]) if terms else None
    stated = re.sub(r"^[\s$]*(?:\+|(-))\s*", r"\1", stated.rpartition("=")[2])
    plain = _DECORATION.sub(" ", _UNIT_POWER.sub("", stated))
    terms = _TERM.findall(plain)
    if len(terms) == 1 and not _ALGEBRA.search(_TERM.sub("\0", plain)):
        return _value(terms[0])
    return re.sub(r"[\s$]", "", stated).rstrip(".") if terms else None


def tagged_answer(text: str) -> str:
    """What the last <answer> tags hold, or else the whole text."""
    before, _, _ = text.rpartition("</answer>")
    _, opened, answer = before.rpartition("<answer>")
    return answer if opened and answer.strip() else text


def stated_answer(text: str) -> str | None:
    r"""What the last \boxed{} or #### holds, or the whole text if it is only an expression."""
    stated = [(box.start(), box[1][1:-1]) for box in _BOX.finditer(text) if box[1][1:-1].strip()]
    for marker in _MARKER.finditer(text):
        if term := _TERM.match(text, marker.end()):
            stated.append((marker.start(), term[0]))
    if stated:
        return max(stated)[1]
    return None if _WORD.search(_ENVIRONMENT.sub("", text).strip()) else text


def respelt(text: str) -> str:
    """With one spelling for digits, minus signs, thousands separators and fractions."""
    text = re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text)
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    return re.sub("[¼-¾⅐-⅞]", lambda one: " " + _slashed(one[0]), text)


def with_decimal_points(text: str) -> str:
    """3,5 becomes 3.5, and 1.234,5 becomes 1234.5."""
    return _DECIMAL_COMMA.sub(lambda one: one[0].replace(".", "").replace(",", "."), text)


def _slashed(fraction: str) -> str:
    return unicodedata.normalize("NFKC", fraction).replace("\N{FRACTION SLASH}", "/")


def _value(term: str) -> Value:
    if len(term) > _LONGEST_RATIONAL:
        return term
    plain = term.replace(",", "")
    plain = re.sub(rf"\\frac\{{({_DECIMAL})\}}\{{({_DECIMAL})\}}", r" \1/\2", plain)
    plain = re.sub(rf"{_TIMES_TEN}10\^", "e", re.sub(r"\^\{(-?\d+)\}", r"^\1", plain))
    if not (parts := _RATIONAL.fullmatch(plain)):
        return term.replace(" ", "")
    try:
        number = Fraction(parts["top"]) ** int(parts["power"] or 1) / Fraction(parts["bottom"] or 1)
    except ZeroDivisionError:
        return term.replace(" ", "")
    number += int(parts["whole"] or 0)
    return -number if parts["minus"] else number
