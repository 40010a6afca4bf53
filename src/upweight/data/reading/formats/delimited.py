"""CSV and TSV, with whichever separator the file uses."""

import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TextIO

from upweight.data.columns import known_names
from upweight.data.reading.formats.tables import HEADER_SEARCH_ROWS, Line, find_header, read_table
from upweight.data.rows import MAX_RECORD_CHARS, Row, too_large
from upweight.errors import UserError
from upweight.settings.data import ReadSettings

_SCORES = [re.compile(kind, re.IGNORECASE) for kind in (r" *[-+]?[0-9.,]+", "true|false|yes|no")]

log = logging.getLogger(__name__)


class _QuoteError(UserError):
    """Double quotes that do not pair up as CSV needs them to."""


@dataclass(frozen=True)
class _Dialect:
    """One way to split a file into cells. Each call of `lines` reads it from the start."""

    file: TextIO
    path: Path
    separator: str
    spaced: bool = False
    quoted: bool = True

    def lines(self) -> Iterator[Line]:
        reader = csv.reader(
            self._text_lines(),
            delimiter=self.separator,
            skipinitialspace=self.spaced,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            strict=True,
        )
        where, start = f"{self.path}, line 1", 1
        try:
            for cells in reader:
                if reader.line_num > start and self._joins_rows(cells):
                    raise csv.Error(f"they join it to line {reader.line_num}")
                yield Line(where, cells)
                start = reader.line_num + 1
                where = f"{self.path}, line {start}"
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(where) from None
            raise _QuoteError(
                f"{where}: the double quotes in this row do not pair up ({error}). "
                'Put quotes around the whole cell, and write each one inside it as "".'
            ) from None

    def top(self) -> list[Line]:
        """The first lines, up to any that this dialect cannot read."""
        lines: list[Line] = []
        with suppress(_QuoteError):  # raised again when the rows are read
            lines.extend(islice(self.lines(), HEADER_SEARCH_ROWS))
        return lines

    def _joins_rows(self, cells: list[str]) -> bool:
        """Whether each line of this record would be a whole row by itself."""
        lines = self.separator.join(cells).split("\n")
        rows = [line.split(self.separator) for line in lines if line]
        if (
            len(rows) < 2
            or len(cells) < 2
            or any(len(row) != len(cells) or not row[0] for row in rows)
        ):
            return False
        # Prose has commas of its own, so there it also takes a column of scores.
        scored = (
            all(map(kind.fullmatch, column))
            for column in zip(*rows, strict=True)
            for kind in _SCORES
        )
        return self.separator == "\t" or any(scored)

    def _text_lines(self) -> Iterator[str]:
        self.file.seek(0)
        for number, text in enumerate(
            iter(lambda: self.file.readline(MAX_RECORD_CHARS + 1), ""), 1
        ):
            if len(text) > MAX_RECORD_CHARS:
                raise too_large(f"{self.path}, line {number}")
            yield _without_gaps(text, self.separator) if self.quoted and '" ' in text else text


def _without_gaps(line: str, separator: str) -> str:
    """Without the spaces between a closing quote and the end of its cell."""
    end = re.escape(separator)
    return re.sub(rf'(?<=[^"{end}])("(?:"")*) +(?={end}|\r?$)', r"\1", line)


def read_delimited(
    file: TextIO, path: Path, settings: ReadSettings, dropped: Counter[str]
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    separators = "\t,;|" if ".tsv" in path.name.lower() else ",\t;|"
    known = known_names(settings)
    dialects = [_Dialect(file, path, separator) for separator in separators]
    dialect = max(dialects, key=lambda dialect: find_header(dialect.top(), known)[:2])
    dialect = replace(dialect, spaced=_is_spaced(dialect, known))
    if dialect.separator == "\t" and not _quotes_pair_up(dialect):
        log.warning(f"The double quotes in {path} do not enclose cells, so they are read as text.")
        dialect = replace(dialect, quoted=False)
    return read_table(dialect.lines(), settings, dropped)


def _is_spaced(dialect: _Dialect, known: frozenset[str]) -> bool:
    """Whether a space follows each separator. Otherwise a cell's first space is its own."""
    top = dialect.top()
    names = top[find_header(top, known).position].cells[1:] if top else []
    return bool(names) and all(re.match(" +[^ ]", name) for name in names)


def _quotes_pair_up(dialect: _Dialect) -> bool:
    """Spreadsheets quote the cells of a TSV file, and most other programs do not."""
    try:
        deque(dialect.lines(), maxlen=0)
    except _QuoteError:
        return False
    return True
