"""A list of answers, each an object with its text and its scores, as in UltraFeedback."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from upweight.data.cells import structure
from upweight.data.chats import is_chat, is_transcript, split_texts
from upweight.data.columns import (
    NAMES,
    RANKS,
    all_columns,
    looks_like_scores,
    named,
    values_of,
)
from upweight.data.reading.conversions.conversion import (
    Conversion,
    Converted,
    Values,
    renamed,
    without,
)
from upweight.data.rows import CellError, Row
from upweight.settings.data import ReadSettings

_LISTS = ("completions", "responses", "answers", "generations", "outputs", "candidates")
_TEXTS = (*NAMES["completion"], "text", "content")


def find_nested_answers(sample: Sequence[Row], settings: ReadSettings) -> Conversion | None:
    columns = all_columns(sample)
    rivals = named(columns, [*NAMES["completion"], *NAMES["chosen"]])
    for column in named(columns, _LISTS):
        items = [item for value in values_of(sample, column) for item in _objects(value)]
        fields = list(dict.fromkeys(name for item in items for name in item))
        texts = named(fields, _TEXTS)
        if texts and not named(fields, ["role", "from"]) and rivals[:1] in ([], [column]):
            # Without scores, their order is not taken for a ranking.
            target = "completions" if any(map(looks_like_scores, fields)) else "answers"
            convert = partial(_unnested, column, texts[0], target)
            return Conversion(f"a list of answers, in {f'{column}.{texts[0]}'!r}", convert)
        if not items and not rivals and _are_rated_texts(sample, column):  # distilabel's
            return Conversion(f"a list of answers, in {column!r}", renamed(column, "completions"))
    return None


def _are_rated_texts(sample: Sequence[Row], column: str) -> bool:
    ratings = named(all_columns(sample), [*NAMES["reward"], *RANKS])
    return bool(ratings) and all(
        any(isinstance(value, list) for value in values_of(sample, name))
        for name in (column, ratings[0])
    )


def _objects(value: Any) -> list[Values]:
    with suppress(CellError):
        if is_chat(value := structure(value)):
            return [item for item in value if isinstance(item, dict)]
    return []


def _unnested(column: str, text: str, target: str, row: Values) -> Converted:
    """Each field of the answers becomes a column of lists."""
    answers, row = structure(row[column]) or [], without(row, column)
    for field in dict.fromkeys(name for answer in answers for name in answer if name != text):
        row[f"{column}.{field}" if field in row else field] = [one.get(field) for one in answers]
    if is_transcript(prompt := row.get("prompt")) and str(prompt).rstrip().endswith("Assistant:"):
        row["prompt"] = split_texts(str(prompt), str(prompt))[0]  # Nectar's
    yield row | {target: [answer.get(text) for answer in answers]}
