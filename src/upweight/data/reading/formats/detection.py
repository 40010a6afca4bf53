"""Choosing a file's reader by what it holds, since names often mislead."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from upweight.data.reading.formats.arrow import read_parquet
from upweight.data.reading.formats.delimited import read_delimited
from upweight.data.reading.formats.json_rows import read_json
from upweight.data.reading.formats.workbooks import read_workbook
from upweight.data.rows import Row
from upweight.errors import UserError
from upweight.runtime.text import open_bytes, open_text
from upweight.settings.data import ReadSettings

_JSON = re.compile(r'[\s\ufeff]*(\[\s*){0,2}\{\s*"')
_UNREAD = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file. Save it as .xlsx or CSV",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"BZh9": "compressed with bzip2. Unpack it first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def read_file(
    path: Path, sheet: str | None, settings: ReadSettings, dropped: Counter[str]
) -> Iterator[Row]:
    """The file's rows. Lines that hold no data are counted in `dropped`."""
    with open_bytes(path) as file:
        start = file.read(64)
        for signature, advice in _UNREAD.items():
            if start.startswith(signature):
                raise UserError(f"{path} is {advice}.")
        if start.startswith(b"PK\x03\x04"):
            yield from read_workbook(path, sheet, settings, dropped)
        elif sheet is not None:
            raise UserError(f"{path} is one file, with no splits. Leave out ':{sheet}'.")
        elif start.startswith(b"PAR1"):
            yield from read_parquet(file, str(path))
        else:
            yield from _read_text(path, settings, dropped)


def _read_text(path: Path, settings: ReadSettings, dropped: Counter[str]) -> Iterator[Row]:
    named_json = path.name.lower().removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson"))
    with open_text(path, settings.encoding) as file:
        if named_json or _JSON.match(file.read(4096)):
            file.seek(0)
            yield from read_json(file, str(path), bare_chats=not settings.prompt_column)
        else:
            yield from read_delimited(file, path, settings, dropped)
