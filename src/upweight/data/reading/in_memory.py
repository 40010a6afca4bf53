"""Data given in Python, saved as JSON lines so that it is read and resumed like any file.

NaN becomes null, arrays become lists and dates become text. Image paths start from the working
folder.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from upweight.data.rows import jsonable, quote
from upweight.errors import UserError
from upweight.runtime.files import json_line, write_text
from upweight.runtime.saved_inputs import write_by_contents
from upweight.runtime.versions import read_versioned

FORMAT_VERSION = 1
_ORIGIN = ".upweight-rows.json"


def holds_rows(value: Any) -> bool:
    """Whether a data argument is the data itself, and not one or more paths."""
    if isinstance(value, list | tuple) and value:
        return not all(isinstance(item, str | PathLike) for item in value)
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def save_rows(name: str, data: Any, root: Path) -> str:
    """Write rows as a file, or a mapping of splits to rows as a folder."""

    def write(folder: Path) -> None:
        folder.mkdir()
        for split, rows in data.items() if isinstance(data, Mapping) else [(name, data)]:
            if not re.fullmatch(r"\w[\w.-]*", str(split)):
                raise UserError(f"{name} has the key {quote(split)}. Name splits like 'train'.")
            with (folder / f"{split}.jsonl").open("wb") as file:
                file.writelines(_lines(rows, str(split)))

    folder = Path(write_by_contents(root, name, write))
    origin = {"format_version": FORMAT_VERSION, "folder": str(Path.cwd())}
    write_text(folder / _ORIGIN, json_line(origin))
    return str(folder if isinstance(data, Mapping) else folder / f"{name}.jsonl")


def paths_start(folder: Path) -> Path:
    """Where relative image paths start. For saved rows: where the program ran."""
    if not (origin := folder / _ORIGIN).is_file():
        return folder
    return Path(read_versioned(origin, FORMAT_VERSION, "Remove it.", folder=str)["folder"])


def _lines(rows: Any, name: str) -> Iterator[bytes]:
    if hasattr(rows, "reset_index"):  # a DataFrame, whose index is a column if it has a name
        rows = rows.reset_index(drop=not any(rows.index.names)).to_dict("records")
    for number, row in enumerate(rows if isinstance(rows, Iterable) else [rows], 1):
        if not isinstance(row, Mapping):
            raise UserError(
                f"Row {number} of {name} is {quote(row)}, not a dict. Give a list of dicts, a "
                "Dataset, a DataFrame, a dict of such splits, or paths."
            )
        yield json_line(jsonable(row)).encode()
