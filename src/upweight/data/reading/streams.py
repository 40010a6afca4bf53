"""The rows of each part of a data argument, in the usual columns. Traces are one part together."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from upweight.data.columns import given_columns
from upweight.data.dialects.unknown import Remarks
from upweight.data.reading.conversions.apply import converted
from upweight.data.reading.locations import Source, read_rows, source_folder, unsplit_files
from upweight.data.reading.traces.reading import are_traces, read_traces
from upweight.data.rows import Row
from upweight.settings.base import as_list
from upweight.settings.data import ReadSettings

_PEEKED_ROWS = 20


class Stream(NamedTuple):
    """Rows that share their column names."""

    name: str
    rows: Iterator[Row]
    settings: ReadSettings
    """Less any column that a conversion used up."""
    folder: Path
    """Where the rows' own paths start."""


def streams(
    source: Source, split: str, settings: ReadSettings, dropped: Counter[str], remarks: Remarks
) -> Iterator[Stream]:
    def traces(name: str, rows: Iterator[Row], folder: Path) -> Stream:
        read = read_traces(rows, name, settings.reward_column, dropped, remarks)
        unflagged = None if settings.reward_column != "none" else "none"
        return Stream(name, read, settings.model_copy(update={"reward_column": unflagged}), folder)

    parts = as_list(source)
    may_be_traces = (
        given_columns(settings).keys().isdisjoint(("prompt", "completion", "chosen", "text"))
    )
    files = [file for one in parts for file in unsplit_files(one, split) or [one]]
    starts = (list(islice(read_rows(f, split, settings, Counter()), _PEEKED_ROWS)) for f in files)
    if may_be_traces and files[1:] and are_traces(starts):
        rows = chain.from_iterable(read_rows(file, split, settings, dropped) for file in files)
        yield traces(" with ".join(map(str, parts)), rows, source_folder(files[0], split))
        return
    for one in parts:
        rest = read_rows(one, split, settings, dropped)
        start, folder = list(islice(rest, _PEEKED_ROWS)), source_folder(one, split)
        if may_be_traces and are_traces([start]):
            yield traces(str(one), chain(start, rest), folder)
        else:
            yield Stream(str(one), *converted(chain(start, rest), settings, dropped), folder)
