"""The one place where a user's file becomes text."""

import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from upweight.errors import UserError

CHUNK = 1 << 20

_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")

log = logging.getLogger(__name__)


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """A seekable file, decompressed if it is gzipped."""
    try:
        with path.open("rb") as raw:
            file: Any = raw if raw.seekable() else io.BufferedReader(io.BytesIO(raw.read()))
            if file.peek(2)[:2] == b"\x1f\x8b":
                file = gzip.GzipFile(fileobj=file)
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(
            f"Cannot read {path} ({error}). Check that it is whole, and that you may read it."
        ) from error


@contextmanager
def open_text(path: Path, encoding: str | None = None, errors: str = "strict") -> Iterator[TextIO]:
    """The file's text, with any line end read as a newline. A BOM overrides `encoding`."""
    with open_bytes(path) as file:
        detected = json.detect_encoding(file.read(4))  # UTF-8, -16 or -32, with or without a BOM
        if not encoding and detected == "utf-8" and _is_windows_1252(file):
            encoding = "cp1252"
            if errors == "strict":
                log.warning(f"{path} is not UTF-8, so it is read as Windows-1252.")
        encoding = encoding if encoding and detected not in _WITH_BOM else detected
        file.seek(0)
        try:
            text = io.TextIOWrapper(file, encoding, errors)  # named, or it would close `file` early
            yield text
        except UnicodeError:
            raise UserError(
                f"{path}, line {_bad_line(file, encoding)}: this is not "
                f"{encoding.removesuffix('-sig').upper()} text. Save it as UTF-8, mend the line, "
                "or name the encoding of data, as in --encoding cp1251."
            ) from None


def read_text(path: Path, encoding: str | None = None, errors: str = "strict") -> str:
    with open_text(path, encoding, errors) as file:
        return file.read()


def _is_windows_1252(file: BinaryIO) -> bool:
    """As Excel saves CSV. Any bytes decode as it, so rule out damaged UTF-8 and other scripts."""
    file.seek(0)
    while (chunk := file.read(CHUNK)) and chunk.isascii():
        pass
    chunk += file.read(4)  # so that its first character is whole
    text = chunk.decode(errors="ignore")
    valid, stray = len(text) - len(text.encode("ascii", "ignore")), len(chunk) - len(text.encode())
    return 20 * valid < stray and not re.search(rb"[\x80-\xff]{5}", chunk)


def _bad_line(file: BinaryIO, encoding: str) -> int:
    file.seek(0)
    try:
        file.read().decode(encoding)
    except UnicodeDecodeError as error:
        return error.object[: error.start].decode(encoding, "replace").count("\n") + 1
    return 1  # UTF-16 was asked for, and the file has no BOM
