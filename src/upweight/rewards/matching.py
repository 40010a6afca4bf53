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


def gold_reward(spec: RewardSpec) -> Reward:
    compare = {"exact_match": exact_match, "token_f1": token_f1, "numeric": numeric}[spec.kind]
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
    if value is None:
        return []
    if isinstance(value, float):  # str() may choose an exponent
        return [format(Decimal(str(value)), "f")]
    if isinstance(value, list | tuple):
        return [str(gold) for gold in value] or [""]  # SQuAD's unanswerable question
    return [str(value)]
