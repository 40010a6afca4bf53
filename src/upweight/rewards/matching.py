"""Rewards that compare an answer with the right ones."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from itertools import filterfalse

from upweight.data.lookup import has_column, lookup
from upweight.data.records import Answer, NoGoodAnswer
from upweight.data.thinking import split_thinking
from upweight.errors import UserError
from upweight.rewards.base import UNIT, Failure, Reward
from upweight.rewards.equivalence import MathChecker
from upweight.rewards.numbers import UNSPACED, final_number
from upweight.rewards.texts import bare_answer, thinking_and_answer
from upweight.settings.rewards import RewardSpec

RULES_VERSION = 4
"""Part of the checkers' fingerprints. Raise it with any change to their scores."""

Checker = Callable[[str, str], float | Failure]

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_CHOICE = re.compile(r"The answer is \(([A-Z])\)")
# Only before a word: alone or at the end, as in "vitamin A", it is part of the answer.
_ARTICLE = re.compile(r"\b(?:the|an)\s+(?=[\"'*(]*\w)|^\W*?\ba\s+(?=[\"'*(]*\w\w)")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_MEANINGFUL = re.compile(
    r"""(
      [+=<>^/]
    | (?<=\d) [-.,:*] (?=\d) | (?<=\d\ ) [-*] (?=\ \d)  # 1.5, 3:45, 2 - 1
    | (?<![\w-]) - (?=[\w$.\\(]) | (?<![\w.]) \. (?=\d)  # -5, .5
    | (?<=\w) [-\#] (?![\w-])                           # A-, C#
    | [(\[] [-\d.]+ (?:\ ?[-+*/,]\ ?[-\d.]+)++ [)\]]     # [0, 1), (2 + 3)
    )""",
    re.VERBOSE,
)


def _words(text: str) -> list[str]:
    """SQuAD's normalisation: no case, punctuation or articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _words_of_any_script(text: str) -> list[str]:
    """As in MLQA: any punctuation goes, and in a script without spaces each character is a word."""
    text = "".join(filterfalse(_is_punctuation, unicodedata.normalize("NFKC", text)))
    return _words(re.sub(f"[{UNSPACED}]", r" \g<0> ", text))


def _normalized(text: str) -> list[str]:
    """Like SQuAD's, but it keeps signs, decimal points and operators, and never empties a text."""
    text = unicodedata.normalize("NFC", text).casefold().replace("\N{MINUS SIGN}", "-")
    pieces = _MEANINGFUL.split(_THOUSANDS.sub("", _ARTICLE.sub("", text)))
    pieces[::2] = ("".join(filterfalse(_is_punctuation, piece)) for piece in pieces[::2])
    pieces[1::2] = (piece.replace(" ", "") for piece in pieces[1::2])
    return " ".join(pieces).split() or text.split()


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character)[0] == "P"


def exact_match(text: str, gold: str) -> float:
    return float(_normalized(text) == _normalized(gold))


def squad_exact_match(text: str, gold: str) -> float:
    return float(_words(text) == _words(gold))


def token_f1(text: str, gold: str) -> float:
    return _f1(Counter(_words_of_any_script(text)), Counter(_words_of_any_script(gold)))


def squad_token_f1(text: str, gold: str) -> float:
    return _f1(Counter(_words(text)), Counter(_words(gold)))


def _f1(given: Counter[str], wanted: Counter[str]) -> float:
    if not given or not wanted:
        return float(given == wanted)
    return 2 * (given & wanted).total() / (given.total() + wanted.total())


def numeric(text: str, gold: str) -> float:
    wanted = final_number(gold)
    if wanted is None:
        raise LookupError(f"the right answer {gold!r:.80} holds no number")
    if isinstance(listed := final_number(gold, False), str) and final_number(text, False) == listed:
        return 1.0  # 1,2 is also a list.
    return float(final_number(text) == wanted)


def chosen_letter(text: str) -> str | None:
    """The X of `The answer is (X)`, if the final answer says that exactly once."""
    letters = _CHOICE.findall(split_thinking(text).answer)
    return letters[0] if len(letters) == 1 else None


def choice(text: str, gold: str) -> float:
    wanted = gold if re.fullmatch("[A-Z]", gold) else chosen_letter(gold)
    if wanted is None:
        raise LookupError(f"the right answer {gold!r:.80} is no letter, nor 'The answer is (X)'")
    return float(chosen_letter(text) == wanted)


def gold_reward(spec: RewardSpec, squad_rule: bool = False) -> Reward:
    checkers: dict[str, Checker] = {
        "exact_match": squad_exact_match if squad_rule else exact_match,
        "token_f1": squad_token_f1 if squad_rule else token_f1,
        "numeric": numeric,
        "choice": choice,
    }
    compare = MathChecker(spec.timeout) if spec.kind == "math" else checkers[spec.kind]
    source_seen = False

    def best(answer: Answer) -> float | Failure:
        golds = [split_thinking(bare_answer(gold)).answer for gold in _golds(answer, spec.column)]
        if not golds:
            return Failure("has no right answer in this row", "prompt")
        _, text, unclosed = thinking_and_answer(answer)
        results = [compare(text, gold) for gold in golds]
        scores = [result for result in results if not isinstance(result, Failure)]
        if len(scores) < len(results) and 1 not in scores:
            return next(result for result in results if isinstance(result, Failure))
        # Thinking that never ends is no answer, even where the right answer is empty.
        return 0.0 if unclosed and not text else max(scores)

    def score(answers: Sequence[Answer]) -> list[float | Failure]:
        # Data with no right answers is a mistake. A few rows without one are only failures.
        nonlocal source_seen
        source_seen |= any(_has_source(answer, spec.column) for answer in answers)
        if not source_seen:
            lack = f"the data has no column {spec.column!r}" if spec.column else "there are none"
            raise UserError(
                f"{spec.kind} compares with right answers, but {lack}. Name their column, as in "
                f"{spec.kind},column=NAME. Columns: {', '.join(answers[0].columns) or 'none'}."
            )
        return [best(answer) for answer in answers]

    return Reward(score, UNIT, f"rules {RULES_VERSION}" + " of SQuAD" * squad_rule)


def _has_source(answer: Answer, column: str | None) -> bool:
    if column:
        return has_column(answer.columns, column)
    return bool(answer.gold) or isinstance(answer.gold, NoGoodAnswer)


def _golds(answer: Answer, column: str | None) -> Sequence[str]:
    if column is None:
        return answer.gold
    value = lookup(answer.columns, column)
    if isinstance(value, Mapping):  # SQuAD's {"text": [...], "answer_start": [...]}
        value = value["text"]
    values = value if isinstance(value, list | tuple) else [value]
    if not values:  # SQuAD's unanswerable question
        return [""]
    return [_as_text(gold) for gold in values if gold is not None]


def _as_text(gold: object) -> str:
    """A float is written out, since str() may choose an exponent."""
    return format(Decimal(str(gold)), "f") if isinstance(gold, float) else str(gold)
