"""Opening a file, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from upweight.errors import UserError

log = logging.getLogger(__name__)

CHUNK = 1 << 20

_MARKS = {  # UTF-32's mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Western text has an accent here and there. Other scripts fill whole words with high bytes.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{5}|[\x81\x8d\x8f\x90\x9d]")


def open_bytes(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path)) if compressed else path.open("rb")


def open_text(path: Path, encoding: str) -> TextIO:
    """The file's text, with every kind of line end read as a newline."""
    return io.TextIOWrapper(open_bytes(path), encoding=encoding)


def find_encoding(path: Path, start: bytes, given: str | None) -> str:
    """An encoding in which the whole file decodes. `start` is its first bytes."""
    stated = next((name for mark, name in _MARKS.items() if start.startswith(mark)), given)
    encoding = stated or _unmarked_utf16(start) or "utf-8"
    line = _first_bad_line(path, encoding)
    if line is None:
        return encoding
    if not stated and encoding == "utf-8" and _looks_western(path):
        log.warning(
            f"{path} is not UTF-8, so it is read as Windows-1252. "
            "If its accents look wrong, give --encoding."
        )
        return "cp1252"
    raise UserError(
        f"{path}, line {line}: this is not {encoding.removesuffix('-sig').upper()} text. Mend the "
        "line, save the file as UTF-8, or name its encoding, as in --encoding cp1251."
    )


def _chunks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        while chunk := file.read(CHUNK):
            yield chunk


def _unmarked_utf16(start: bytes) -> str | None:
    if re.match(rb"([^\0]\0){4}", start):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(\0[^\0]){4}", start) else None


def _first_bad_line(path: Path, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for chunk in _chunks(path):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].decode(encoding, "replace").count("\n")
    except UnicodeError:  # UTF-16 was asked for, and the file has no byte-order mark
        return line
    return None


def _looks_western(path: Path) -> bool:
    """Tell Windows-1252 from other legacy encodings, and from UTF-8 with a damaged spot."""
    valid = invalid = 0
    for chunk in _chunks(path):
        if _NOT_WESTERN.search(chunk):
            return False
        text = chunk.decode("utf-8", "ignore")
        valid += len(text) - len(text.encode("ascii", "ignore"))
        invalid += len(chunk) - len(text.encode())
    return valid * 20 < invalid  # now and then, Windows-1252 spells valid UTF-8 by chance
