"""Rewards that compare an answer with the right ones."""

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal

from upweight.data.records import Answer
from upweight.errors import UserError
from upweight.rewards.base import UNIT, Reward
from upweight.rewards.texts import bare_answer
from upweight.settings.rewards import RewardSpec

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
# A hyphen directly after a word or a digit is a dash or a subtraction, not a sign.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)")
_CHOICE = re.compile(r"The answer is \(([A-Z])\)")


def _words(text: str) -> list[str]:
    """SQuAD's normalisation: no case, punctuation or articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def exact_match(text: str, gold: str) -> float:
    return float(_words(text) == _words(gold))


def token_f1(text: str, gold: str) -> float:
    given, wanted = Counter(_words(text)), Counter(_words(gold))
    if not given or not wanted:
        return float(given == wanted)
    return 2 * (given & wanted).total() / (given.total() + wanted.total())


def final_number(text: str) -> Decimal | None:
    """The number after `####`, as in GSM8K, or else the last one."""
    before, marker, after = text.partition("####")
    numbers = (marker and _NUMBER.findall(after)[:1]) or _NUMBER.findall(before)
    return Decimal(re.sub("[,$]", "", numbers[-1])) if numbers else None


def numeric(text: str, gold: str) -> float:
    wanted = final_number(gold)
    if wanted is None:
        raise LookupError(f"the right answer {gold!r:.80} holds no number")
    return float(final_number(text) == wanted)


def chosen_letter(text: str) -> str | None:
    """The X of `The answer is (X)`, if the text says that exactly once."""
    letters = _CHOICE.findall(text)
    return letters[0] if len(letters) == 1 else None


def choice(text: str, gold: str) -> float:
    wanted = gold if re.fullmatch("[A-Z]", gold) else chosen_letter(gold)
    if wanted is None:
        raise LookupError(f"the right answer {gold!r:.80} is no letter, nor 'The answer is (X)'")
    return float(chosen_letter(text) == wanted)


def gold_reward(spec: RewardSpec) -> Reward:
    measures = {each.__name__: each for each in (exact_match, token_f1, numeric, choice)}
    compare = measures[spec.kind]
    source_seen = False

    def best(answer: Answer) -> float:
        golds = _golds(answer, spec.column)
        if not golds:
            raise LookupError("this row has no right answer")
        return max(compare(bare_answer(answer.text), bare_answer(gold)) for gold in golds)

    def score(answers: Sequence[Answer]) -> list[float]:
        # Data with no right answers is a mistake. A few rows without one are only failures.
        nonlocal source_seen
        source_seen |= any(spec.column in a.columns if spec.column else a.gold for a in answers)
        if not source_seen:
            lack = f"the data has no column {spec.column!r}" if spec.column else "there are none"
            raise UserError(
                f"{spec.kind} compares with right answers, but {lack}. Name their column, as in "
                f"{spec.kind},column=NAME. Columns: {', '.join(answers[0].columns) or 'none'}."
            )
        return [best(answer) for answer in answers]

    return Reward(score, UNIT)


def _golds(answer: Answer, column: str | None) -> Sequence[str]:
    if column is None:
        return answer.gold
    value = answer.columns.get(column)
    if isinstance(value, Mapping):  # SQuAD's {"text": [...], "answer_start": [...]}
        value = value["text"]
    values = value if isinstance(value, list | tuple) else [value]
    if not values:  # SQuAD's unanswerable question
        return [""]
    return [_as_text(gold) for gold in values if gold is not None]


def _as_text(gold: object) -> str:
    """A float is written out, since str() may choose an exponent."""
    return format(Decimal(str(gold)), "f") if isinstance(gold, float) else str(gold)
