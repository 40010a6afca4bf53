"""Conversations and pairs that only their shape tells apart, since a usual name is missing."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from upweight.data.cells import verdict
from upweight.data.chats import is_chat
from upweight.data.columns import NAMES, all_columns, named, plain, values_of
from upweight.data.reading.conversions.conversion import (
    Conversion,
    Converted,
    Values,
    renamed,
    without,
)
from upweight.data.rows import Row
from upweight.settings.data import ReadSettings

_TEXTS = [name for role in ("prompt", "messages", "completion", "chosen") for name in NAMES[role]]

log = logging.getLogger(__name__)


def find_unnamed_chat(sample: Sequence[Row], settings: ReadSettings) -> Conversion | None:
    """The only column of messages, in a file that has no other text to read."""
    columns = all_columns(sample)
    if settings.prompt_column or named(columns, set(_TEXTS) - {"source"}):
        return None
    chats = [column for column in columns if any(map(_has_roles, values_of(sample, column)))]
    if len(chats) != 1:
        return None
    return Conversion(f"conversations, in {chats[0]!r}", renamed(chats[0], "messages"))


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
    if is_chat(better) and isinstance(worse, str):
        worse = [*better[:-1], {"role": "assistant", "content": worse}]
    yield without(row, chosen, rejected) | {"chosen": better, "rejected": worse}
