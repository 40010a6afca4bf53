"""Choosing the conversions that a file needs, and applying them as its rows stream by."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from upweight.data.columns import SAMPLE_ROWS, given_columns
from upweight.data.lookup import has_column, lookup
from upweight.data.reading.conversions.apps import find_argilla
from upweight.data.reading.conversions.conversion import Conversion
from upweight.data.reading.conversions.exports import find_export
from upweight.data.reading.conversions.shapes import (
    find_message_trees,
    find_nested_answers,
    find_rejected_alone,
    find_tools_elsewhere,
    find_unnamed_chat,
)
from upweight.data.reading.conversions.side_by_side import find_side_by_side
from upweight.data.rows import Row, errors_named
from upweight.settings.data import ReadSettings

_FINDERS = (
    find_export,
    find_argilla,
    find_message_trees,
    find_unnamed_chat,
    find_side_by_side,
    find_rejected_alone,
    find_nested_answers,
)

log = logging.getLogger(__name__)


def converted(
    rows: Iterator[Row], settings: ReadSettings, dropped: Counter[str]
) -> tuple[Iterator[Row], ReadSettings]:
    """The rows in the usual columns, and the settings less any column that was used up."""
    given = given_columns(settings)
    if dotted := [name for name in given.values() if "." in name]:
        rows = (_with_dotted(row, dotted) for row in rows)
    is_named = given.keys() & {"completion", "chosen", "rejected", "text"}
    for find in (*([] if is_named else _FINDERS), find_tools_elsewhere):
        sample = list(islice(rows, SAMPLE_ROWS))
        rows = chain(sample, rows)
        if sample and (conversion := find(sample, settings)):
            log.info(f"{sample[0].where.partition(', ')[0]} holds {conversion.name}.")
            rows = _applied(conversion, rows, dropped)
            if conversion.uses:
                settings = settings.model_copy(update={"reward_column": None})
    return rows, settings


def _with_dotted(row: Row, names: list[str]) -> Row:
    found = {name: lookup(row.values, name) for name in names if has_column(row.values, name)}
    return Row(row.values | found, row.where)


def _applied(conversion: Conversion, rows: Iterable[Row], dropped: Counter[str]) -> Iterator[Row]:
    for row in rows:
        with errors_named(row, conversion.name):
            results = list(conversion.convert(row.values))
        for result in results:
            if isinstance(result, str):
                dropped[result] += 1
            else:
                yield Row(result, row.where)
