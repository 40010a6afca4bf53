"""The one place where a user's file becomes text."""

import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from upweight.errors import UserError

CHUNK = 1 << 20

_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
_NOT_ASCII = re.compile(rb"[\x80-\xff]{1,64}[\x80-\xbf]{0,3}")  # in UTF-8, whole characters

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
        if not encoding and detected == "utf-8" and (sample := _unless_utf8(file)):
            encoding = _chardet(sample)
            if encoding and errors == "strict":
                log.warning(
                    f"{path} is not UTF-8, and is read as {encoding}. If its text looks wrong, "
                    "save it as UTF-8, or name the encoding of data with --encoding."
                )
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


def _unless_utf8(file: BinaryIO) -> bytes:
    """The bytes around the first that are not ASCII, or none if those are valid UTF-8.

    So a UTF-8 file never goes to the detector, and damage later in it is an error.
    """
    file.seek(0)
    while (chunk := file.read(CHUNK)) and chunk.isascii():
        pass
    if not (found := _NOT_ASCII.search(chunk := chunk + file.read(CHUNK))):
        return b""
    with suppress(UnicodeDecodeError):
        found[0].decode()
        return b""
    return chunk[max(found.start() - 1000, 0) :]


def _chardet(sample: bytes) -> str | None:
    import chardet  # takes a twentieth of a second

    era = chardet.EncodingEra.MODERN_WEB  # not DOS or mainframe code pages
    return chardet.detect(sample, encoding_era=era, prefer_superset=True)["encoding"]


def _bad_line(file: BinaryIO, encoding: str) -> int:
    file.seek(0)
    try:
        file.read().decode(encoding)
    except UnicodeDecodeError as error:
        return error.object[: error.start].decode(encoding, "replace").count("\n") + 1
    return 1  # UTF-16 was asked for, and the file has no BOM
