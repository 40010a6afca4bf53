"""Writing a model's answer as a row, without the columns that described an earlier answer."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import xxhash

from upweight.data.cells import is_unscored, verdict
from upweight.data.columns import ABOUT_ANSWERS, NAMES, looks_like_scores, plain
from upweight.data.prompt_templates import template_columns
from upweight.data.reading.pictures import image_cells
from upweight.data.records import Answer, Example
from upweight.data.rows import jsonable

_OF_QUESTION = re.compile(
    r"(^|_)(truth|true|gold(en)?|expected|references?|targets?|solutions?|ideal|prompt|question"
    r"|query|problem|task|difficulty|input|max|min|rubrics?|criteria)(_|$)"
    r"|^(correct|best|right|accepted)_(answer|option|choice|letter|label|response|output)s?$"
)
_OF_ANSWER = re.compile(
    r"(^|_)(judge(ment|d)?|judgment|critique|verdict|feedback|raters?|annotators?|thumbs?"
    r"|(dis)?liked|latency|ttft|logprobs?|perplexity|llm|generator|verbosity|(finish|stop)_reason"
    r"|(total|num|n)_tokens)(_|$)"
    r"|^(response|completion|reply|generation|output|chosen|rejected)_"
    r"|^(model|answer)_(name|id|version|used|length|label)$|^(model|provider|usage)(_[ab])?$"
    r"|^(duration|elapsed|time)_(ms|s|seconds)$|^(cost_usd|tokens_used|top_p|system_fingerprint)$"
    r"|^(reasoning(_content)?|thinking|tool_calls|temperature)$"
)
_QUALITY = re.compile(r"(ness|complexity|clarity|creativity|empathy|^tone|^style|^tokens)$")
"""Columns that rate or measure an answer, if they hold a number."""
_NESTED = re.compile(r"(^|_)(meta|metadata|info|extra|annotations?)(_|$)")
_ID = re.compile(r"(^|_)(id|uid|uuid|idx|index)$")

log = logging.getLogger(__name__)


def answer_row(answer: Answer, stale: Collection[str] = ()) -> dict[str, Any]:
    """The answer's row as JSON values, without the `stale` columns."""
    columns = {**_without(answer.columns, stale), **image_cells(answer.images)}
    own = {"prompt": answer.prompt, "completion": answer.text}
    return jsonable(own | ({"gold": answer.gold} if answer.gold else {}) | columns | own)


def stale_columns(examples: Sequence[Example], prompt_template: str | None = None) -> set[str]:
    """The columns that describe the rows' answers, and would be wrong beside new ones.

    There is one example for each row. A nested field is given as COLUMN.FIELD.
    """
    answered = [example for example in examples if example.completions and example.columns]
    named = {name for example in answered for name in stale_by_name(example.columns)}
    found = {*named, *_differing(answered), *_holding_poor_answers(answered)}
    if stale := found.difference(template_columns(prompt_template or "")):
        log.info("Not copied, since they describe the old answers: %s.", ", ".join(sorted(stale)))
    return stale


def stale_by_name(columns: Mapping[str, Any]) -> set[str]:
    """The columns of one row whose names show that they describe its answer."""
    stale = set()
    for name, value in columns.items():
        if _describes_answer(name, value):
            stale.add(name)
        elif isinstance(value, dict) and _NESTED.search(_words(name)):
            stale.update(f"{name}.{field}" for field in stale_by_name(value))
    return stale


def _describes_answer(name: str, value: Any) -> bool:
    words = _words(name)
    if plain(name) in ABOUT_ANSWERS:
        return True
    if _OF_QUESTION.search(words):
        return False
    if isinstance(value, dict) and any(_OF_QUESTION.search(_words(key)) for key in value):
        return words == "usage"  # Not verl's reward_model, which holds the ground truth.
    if _OF_ANSWER.search(words):
        return True
    is_measure = not isinstance(value, str) or is_unscored(value) or _is_score(value)
    if words in NAMES["maybe_reward"]:  # `correct` may hold the right choice.
        return words == "grade" or (not is_unscored(value) and verdict(value) is not None)
    return looks_like_scores(words) or (is_measure and bool(_QUALITY.search(words)))


def _is_score(text: str) -> bool:
    return verdict(text) is not None or bool(re.fullmatch(r"\s*[-+]?[\d.,]+\s*", text))


def _differing(rows: Sequence[Example]) -> list[str]:
    """The columns that differ between the answers of most prompts, and so describe answers."""
    by_prompt = defaultdict(list)
    for row in rows:
        by_prompt[xxhash.xxh3_128_digest(row.key.encode())].append(row)
    answered_anew = [
        some for some in by_prompt.values() if len({row.completions[0].text for row in some}) > 1
    ]
    differing = Counter(
        name
        for first, *others in answered_anew
        for name, value in first.columns.items()
        if any(row.columns.get(name) != value for row in others)
    )
    return [
        name
        for name, prompts in differing.items()
        if 2 * prompts > len(answered_anew)
        and not any(kept.search(_words(name)) for kept in (_OF_QUESTION, _ID, _NESTED))
        and plain(name) not in NAMES["completion"]
    ]


def _holding_poor_answers(rows: Sequence[Example]) -> list[str]:
    """The answers' own column if some are bad, since a reward would take it for the truth."""
    if all(one.is_good for row in rows for one in row.completions):
        return []

    def holds_answer(row: Example, name: str) -> bool:
        cell, text = row.columns.get(name), row.completions[0].text
        return str(cell) == text or (isinstance(cell, list) and text in cell)

    return [name for name in rows[0].columns if all(holds_answer(row, name) for row in rows)]


def _without(columns: Mapping[str, Any], stale: Collection[str], at: str = "") -> dict[str, Any]:
    return {
        name: _without(value, stale, f"{at}{name}.") if isinstance(value, dict) else value
        for name, value in columns.items()
        if f"{at}{name}" not in stale
    }


@lru_cache(maxsize=4096)  # asked again for every row
def _words(name: object) -> str:
    return plain(re.sub(r"(?<=[a-z])(?=[A-Z])|\.", "_", str(name)))
