"""Excel workbooks. Cells become text, as they would in a CSV file."""

import datetime
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from upweight.data.columns import known_names
from upweight.data.reading.formats.tables import HEADER_SEARCH_ROWS, Line, find_header, read_table
from upweight.data.rows import Row
from upweight.errors import UserError
from upweight.settings.data import ReadSettings

MAX_UNPACKED_BYTES = 2_000_000_000


def read_workbook(
    path: Path, sheet: str | None, settings: ReadSettings, dropped: Counter[str]
) -> Iterator[Row]:
    known = known_names(settings)
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(part.file_size for part in archive.infolist())
        if size > MAX_UNPACKED_BYTES:
            raise UserError(
                f"{path} unpacks to over the limit of {MAX_UNPACKED_BYTES:,} bytes. Save it as CSV."
            )
        with closing(_open(path, True)) as results, closing(_open(path, False)) as formulas:

            def lines(title: str) -> Iterator[Line]:
                return _lines(results[title], formulas[title], f"{path}, sheet {title!r}")

            fits = {
                page.title: find_header(list(islice(lines(page.title), HEADER_SEARCH_ROWS)), known)
                for page in results.worksheets
            }
            title = _choose(path, sheet, {title: fit.known for title, fit in fits.items()})
            yield from read_table(lines(title), settings, dropped, ragged=True)
    except UserError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise UserError(
            f"{path} is not a readable Excel workbook ({error}). "
            "Unpack it if it is an archive, or save it again as .xlsx or CSV."
        ) from error


def _open(path: Path, results: bool) -> Any:
    import openpyxl

    return openpyxl.load_workbook(path, read_only=True, data_only=results)


def _choose(path: Path, sheet: str | None, known_columns: dict[str, int]) -> str:
    if sheet is not None and sheet not in known_columns:
        raise UserError(f"{path} has no sheet {sheet!r}. It has {list(known_columns)}.")
    most = max(known_columns.values())
    best = [title for title, count in known_columns.items() if count == most]
    if sheet is None and most and len(best) > 1:
        raise UserError(f"{path} has data in the sheets {best}. Name one, as in {path}:{best[0]}.")
    return sheet or best[0]


def _lines(results: Any, formulas: Any, name: str) -> Iterator[Line]:
    for sheet in (results, formulas):
        sheet.reset_dimensions()  # some programs declare a smaller range than they fill
    rows = zip(results.iter_rows(), formulas.iter_rows(values_only=True), strict=True)
    for number, (cells, sources) in enumerate(rows, 1):
        yield Line(f"{name}, row {number}", list(map(_text, cells, sources)))


def _text(cell: Any, formula: Any) -> str:
    value = cell.value
    if value is None:  # a formula that was never calculated must not pass for an empty cell
        return "" if formula is None or cell.data_type == "str" else str(formula)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int) and re.fullmatch("0+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value).replace("_x000D_", "")  # how Excel stores half of a Windows line end
