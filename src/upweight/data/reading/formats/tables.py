"""Grids of cells to rows: finding the header, and passing over what is not data."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from upweight.data.cells import messages_or_text
from upweight.data.columns import known_names, plain
from upweight.data.rows import MAX_RECORD_CHARS, Row, check_limits, quote, too_large
from upweight.errors import UserError
from upweight.runtime.terminal import counted
from upweight.settings.data import ReadSettings

HEADER_SEARCH_ROWS = 30

_AGGREGATE = re.compile(
    r"\s*((grand|sub|overall)[ -]?)?(totals?|sum|average|avg|mean|median|count|overall"
    r"|min(imum)?|max(imum)?|std|stdev)\.?( (score|rating|reward)s?)?:?\s*",
    re.IGNORECASE,
)


class Line(NamedTuple):
    """One line of a table, split into cells."""

    where: str
    cells: list[str]


class Header(NamedTuple):
    """How well a line would serve as a table's header. Greater is better."""

    known: int
    """How many of its names are those of a prompt, an answer or a score."""
    width: int
    position: int


def find_header(top: Sequence[Line], known: frozenset[str]) -> Header:
    """The line that names the most known columns. Failing that, the first of the widest."""
    best, widest = Header(0, 0, 0), 0
    for position, line in enumerate(top):
        names = [plain(cell) for cell in line.cells if cell.strip()]
        count = len(known.intersection(names))
        # Below a line as wide as itself, one known word is more likely data than a name.
        if (count > best.known and (count > 1 or len(names) > widest)) or (
            not best.known and len(names) > widest
        ):
            best = Header(count, len(names), position)
        widest = max(widest, len(names))
    return best


def read_table(
    lines: Iterator[Line], settings: ReadSettings, dropped: Counter[str], ragged: bool = False
) -> Iterator[Row]:
    """The rows below the header. `ragged` formats leave out a row's last cells when empty."""
    filled = _without_empty(lines, dropped)
    top = list(islice(filled, HEADER_SEARCH_ROWS))
    if not top:
        return
    if settings.column_names:
        position, header = -1, Line("--column-names", list(settings.column_names))
    else:
        position = find_header(top, known_names(settings)).position
        dropped.update(["above the header"] * position)
        header = top[position]
    names = _names(header)
    needed = max(n for n, cell in enumerate(header.cells, 1) if cell.strip())
    for line in chain(top[position + 1 :], filled):
        if line.cells == header.cells:
            dropped["repeated header"] += 1
        elif _is_total(line.cells):
            dropped["totals"] += 1
        else:
            if not ragged:
                _check_width(line, needed, len(names))
            yield _row(line, names)


def _without_empty(lines: Iterable[Line], dropped: Counter[str]) -> Iterator[Line]:
    for line in lines:
        if "".join(line.cells).strip():
            yield line
        else:
            dropped["empty"] += 1


def _names(header: Line) -> list[str]:
    names = [cell.strip() for cell in header.cells]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UserError(
                f"{header.where}: {counted(count, 'column')} are named {name!r}. Rename one."
            )
    return names


def _is_total(cells: list[str]) -> bool:
    """Whether the row is a name such as Total or Average, with only figures and no answer."""
    start = 0 if cells[0] else next(place for place, cell in enumerate(cells) if cell.strip())
    if not _AGGREGATE.fullmatch(cells[start]):
        return False
    others = [cell.strip() for cell in cells[start + 1 :]]
    figures = "".join(others)
    is_sum = "total" in cells[start].lower() or any(map(str.isdigit, figures))
    return is_sum and "" in others and not any(map(str.isalpha, figures))


def _check_width(line: Line, least: int, most: int) -> None:
    if len(line.cells) < least or "".join(line.cells[most:]).strip():
        raise UserError(
            f"{line.where}: the header has {counted(least, 'column')}, but {quote(line.cells)} has "
            f"{len(line.cells)}. Remove the row or give it a cell for each column, with double "
            "quotes around text that holds the separator."
        )


def _row(line: Line, names: list[str]) -> Row:
    if sum(map(len, line.cells)) > MAX_RECORD_CHARS:
        raise too_large(line.where)
    row = Row({name: "" for name in names if name}, line.where)
    for index, cell in enumerate(line.cells):
        name = names[index] if index < len(names) else ""
        if name or cell.strip():
            value = messages_or_text(cell)
            row.values[name or f"column_{index + 1}"] = value
            if value is not cell:
                check_limits(row)
    return row
