"""Layouts that are known by their shape: trees, unnamed chats, lone rejections and the like."""

import logging
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from upweight.data.cells import structure, structure_or_text, verdict
from upweight.data.chats import is_chat, is_transcript, split_texts, standard_role
from upweight.data.columns import (
    NAMES,
    RANKS,
    all_columns,
    looks_like_scores,
    named,
    plain,
    values_of,
)
from upweight.data.dialects.reading import read_messages
from upweight.data.reading.conversions.conversion import (
    Conversion,
    Converted,
    Values,
    renamed,
    without,
)
from upweight.data.rows import CellError, Row, quote
from upweight.data.tools import holds_tools, read_tools
from upweight.settings.data import ReadSettings

_ANY_TEXT = {*NAMES["prompt"], *NAMES["messages"], *NAMES["completion"], *NAMES["chosen"]}
_LISTS = ("completions", "responses", "answers", "generations", "outputs", "candidates")
_TOOLS = ("tools", "functions")
_TOOL_WORD = re.compile("tool|func|api|plugin", re.IGNORECASE)
_TEXTS = (*NAMES["completion"], "text", "content")

log = logging.getLogger(__name__)


def find_message_trees(sample: Sequence[Row], settings: ReadSettings) -> Conversion | None:
    """OpenAssistant's row for each message. Each answer becomes the chat that leads to it."""
    needed = {"message_id", "parent_id", "role", "text"}
    if settings.prompt_column or not needed.issubset(all_columns(sample)):
        return None
    branches: dict[str, list[Values]] = {}

    def convert(row: Values) -> Converted:
        if (parent := row.get("parent_id")) and parent not in branches:
            raise CellError(
                f"it answers the message {quote(parent)}, which is not above it. "
                "Give whole trees, with each message before its replies."
            )
        message = {"role": standard_role(row["role"]), "content": row["text"]}
        if message["role"] not in ("system", "user", "assistant"):
            raise CellError(f"the role {quote(row['role'])} must be 'prompter' or 'assistant'.")
        branch = branches[row["message_id"]] = [*(branches[parent] if parent else []), message]
        if message["role"] == "assistant":
            converted = without(row, "role", "text") | {"messages": branch}
            yield "a deleted answer" if verdict(row.get("deleted")) else converted

    return Conversion("trees of messages", convert)


def find_unnamed_chat(sample: Sequence[Row], settings: ReadSettings) -> Conversion | None:
    """The only column of messages, in a file that has no other text to read."""
    columns = all_columns(sample)
    if settings.prompt_column or named(columns, _ANY_TEXT - {"source"}):
        return None
    chats = [column for column in columns if any(map(_has_roles, values_of(sample, column)))]
    if len(chats) != 1:
        return None
    return Conversion(f"conversations, in {chats[0]!r}", renamed(chats[0], "messages"))


def find_tools_elsewhere(sample: Sequence[Row], settings: ReadSettings) -> Conversion | None:
    """A list of tools under another name, in the column that holds the messages, or on a turn."""
    if any(values_of(sample, name) for name in ("tools", "functions")):
        return None
    places = (place for row in sample for place, cell in _cells(row.values) if holds_tools(cell))
    if not (place := next(places, None)):
        return None

    def convert(row: Values) -> Converted:
        tools = read_tools(dict(_cells(row)).get(place))
        column, _, key = place.partition(".0.")
        if key and tools:
            row = row | {column: [without(row[column][0], key), *row[column][1:]]}
        yield row | {"tools": tools}

    return Conversion(f"tools, in {place!r}", convert)


def _cells(row: Values) -> Iterator[tuple[str, Any]]:
    for name, cell in row.items():
        inner, dot = (cell[0], ".0.") if is_chat(cell) else (cell, ".")
        if isinstance(inner, dict):
            yield from ((f"{name}{dot}{key}", inner[key]) for key in _TOOLS if key in inner)
        if _TOOL_WORD.search(name):
            yield name, cell


def find_rejected_alone(sample: Sequence[Row], settings: ReadSettings) -> Conversion | None:
    """A rejected answer beside an ordinary one, which is then the chosen, as ms-swift has them."""
    columns = all_columns(sample)
    rejected = named(columns, [*NAMES["rejected"], "rejected_messages"])
    answers = named(columns, NAMES["completion"]) or named(columns, NAMES["messages"])
    is_rated = settings.reward_column or named(columns, [*NAMES["reward"], *NAMES["chosen"]])
    if is_rated or not rejected or not answers:
        return None
    values = values_of(sample, rejected[0])
    is_flag = plain(rejected[0]) == "rejected" and None not in map(verdict, values)
    if is_flag or len(values) * 2 <= len(sample):
        if values:
            log.warning(
                f"{sample[0].where}: the column {rejected[0]!r} is not read. If it holds worse "
                "answers, give --chosen-column and --rejected-column."
            )
        return None
    name = f"pairs, in {answers[0]!r} and {rejected[0]!r}"
    return Conversion(name, partial(_paired, answers[0], rejected[0]))


def _has_roles(value: Any) -> bool:
    return is_chat(value) and not value[0].keys().isdisjoint(("role", "from"))


def _paired(chosen: str, rejected: str, row: Values) -> Converted:
    better, worse = row[chosen], row.get(rejected)
    if worse in (None, "", []):
        yield "no rejected answer"
        return
    if is_chat(better):
        worse = {"role": "assistant", "content": worse} if isinstance(worse, str) else worse
        worse = [worse] if isinstance(worse, dict) else worse
        if read_messages(worse)[0]["role"] == "assistant" and worse[0] != better[0]:
            worse = [*better[:-1], *worse]
    yield without(row, chosen, rejected) | {"chosen": better, "rejected": worse}


def find_nested_answers(sample: Sequence[Row], settings: ReadSettings) -> Conversion | None:
    columns = all_columns(sample)
    rivals = named(columns, [*NAMES["completion"], *NAMES["chosen"]])
    for column in named(columns, _LISTS):
        lists = filter(is_chat, map(structure_or_text, values_of(sample, column)))
        items = [item for objects in lists for item in objects if isinstance(item, dict)]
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


def _unnested(column: str, text: str, target: str, row: Values) -> Converted:
    """Each field of the answers becomes a column of lists."""
    answers, row = structure(row[column]) or [], without(row, column)
    for field in dict.fromkeys(name for answer in answers for name in answer if name != text):
        row[f"{column}.{field}" if field in row else field] = [one.get(field) for one in answers]
    if is_transcript(prompt := row.get("prompt")) and str(prompt).rstrip().endswith("Assistant:"):
        row["prompt"] = split_texts(str(prompt), str(prompt))[0]  # Nectar's
    yield row | {target: [answer.get(text) for answer in answers]}
