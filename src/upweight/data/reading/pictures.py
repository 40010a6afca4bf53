"""The images that a row names, as `Picture`s, and back into the cells of a new file."""

import base64
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import xxhash

from upweight.data import cells
from upweight.data.images import read_image_file, require_whole
from upweight.data.records import Picture
from upweight.data.rows import CellError, Row, quote
from upweight.runtime.terminal import counted

_SOURCE_KEYS = ("bytes", "path", "image", "image_url", "url", "images", "value")
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_BASE64 = re.compile(r"data:[^,]*;base64,|(?=(/9j/|iVBORw0K)[^.]{60})")  # bare: JPEG or PNG
_MEDIA = {
    spelling(kind + ending)
    for kind in ("video", "audio")
    for ending in ("", "s", "_path", "_paths", "_file", "_url")
    for spelling in (str.lower, str.capitalize)
}
_IGNORE = "To read the text alone, give --image-column none."


class PictureReader:
    """Reads the images of a data file in `folder`. Each is hashed and checked once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Picture] = {}
        self._whole: set[str] = set()

    def __call__(self, cell: Any) -> list[Picture]:
        return [self._picture(source) for source in _sources(cell)]

    def for_parts(self, parts: list[Any], listed: list[Picture]) -> list[Picture]:
        """The images of message parts. An empty part takes the next of the row's `listed` ones."""
        held = list(map(self, parts))
        empty = held.count([])
        if not empty and listed == [picture for some in held for picture in some]:
            return listed
        if empty != len(listed):
            raise CellError(
                f"the messages leave room for {counted(empty, 'image')}, and the row's image "
                f'column has {len(listed)}. Write one {{"type": "image"}} for each.'
            )
        rest = iter(listed)
        return [picture for some in held for picture in some or [next(rest)]]

    def absolute(self, value: Any, is_source: bool) -> Any:
        """A cell that has been read, with its image paths made absolute."""
        if isinstance(value, list):
            return [self.absolute(item, is_source) for item in value]
        if isinstance(value, dict):
            return {key: self.absolute(item, key in _SOURCE_KEYS) for key, item in value.items()}
        if not is_source or not isinstance(value, str):
            return value
        if value in self._files:
            return self._files[value].path
        return self.absolute(found, True) if isinstance(found := _listed(value), list) else value

    def _picture(self, source: str | bytes) -> Picture:
        if isinstance(source, bytes):
            return self._held(source)
        if source not in self._files:
            if prefix := _BASE64.match(source):
                return self._held(_decoded(source[prefix.end() :]))
            path = self._find(source)
            try:
                state = path.stat()
                digest = _file_digest(path, state.st_size, state.st_mtime_ns)
            except CellError as error:
                raise CellError(f"the image {path} {error}") from None
            self._files[source] = Picture(digest, path=str(path))
        return self._files[source]

    def _held(self, content: bytes) -> Picture:
        digest = xxhash.xxh3_128_hexdigest(content)
        if digest not in self._whole:
            try:
                require_whole(content)
            except CellError as error:
                raise CellError(f"the image {error}") from None
            self._whole.add(digest)
        return Picture(digest, content=content)

    def _find(self, source: str) -> Path:
        name = source.strip()
        if name.startswith("file://"):
            name = unquote(name.removeprefix("file://"))
        elif _URL.match(name):
            raise CellError(
                f"{quote(name)} is a URL, and images are never fetched. "
                f"Download it and give its path. {_IGNORE}"
            )
        for spelling in (name, name.replace("\\", "/")):
            try:
                if (path := self._folder / Path(spelling).expanduser()).is_file():
                    return path
            except (OSError, RuntimeError):  # too long for a name, or ~nobody
                break
        raise CellError(
            f"there is no image file {quote(name)}. Paths start from {self._folder}. "
            f"Mend the path, or empty the cell. {_IGNORE}"
        )


def require_no_media(row: Row) -> None:
    """Without its video or sound, a row would teach answers to a question that was never seen."""
    if _MEDIA.isdisjoint(row.values):
        return
    for column in sorted(_MEDIA.intersection(row.values)):
        value = row.values[column]
        is_file = isinstance(value, str) and re.search(r"\.\w{2,4}\W*$|://|;base64,", value)
        if is_file or (isinstance(value, list | dict | bytes) and value):
            raise row.error(column, f"video and audio cannot be read, only images. {_IGNORE}")


def _sources(cell: Any) -> list[str | bytes]:
    """The path, URI or content of each image in a cell, or in a part of a message."""
    cell = _listed(cell)
    if isinstance(cell, list):
        return [source for item in cell for source in _sources(item)]
    if isinstance(cell, dict):
        if (content := cell.get("bytes")) and isinstance(content, str | bytes):
            return [_decoded(content) if isinstance(content, str) else content]
        if cell.keys() & {*_SOURCE_KEYS, "type"} and cell.get("source") is None:
            return next(filter(None, (_sources(cell.get(key)) for key in _SOURCE_KEYS)), [])
    elif _is_empty(cell):
        return []
    elif isinstance(cell, str | bytes):
        return [cell]
    raise CellError(f"expected an image's path or bytes, not {quote(cell)}. {_IGNORE}")


def with_names(pictures: list[Picture], cell: Any) -> list[Picture]:
    """The pictures with the names in an image_id cell, which may also stand alone."""
    listed = _listed(cell)
    items = listed if isinstance(listed, list) else [listed]
    names = [_name(item) for item in items if not _is_empty(item)]
    if not names:
        return pictures
    if pictures and len(names) != len(pictures):
        raise CellError(
            f"expected {counted(len(pictures), 'name')}, one for each image, not {quote(cell)}. "
            "Give a list, or rename the column."
        )
    return [
        replace(one, digest=xxhash.xxh3_128_hexdigest(f"{one.digest}:{name}".encode()), name=name)
        for one, name in zip(pictures or [Picture("")] * len(names), names, strict=True)
    ]


def image_cells(pictures: Sequence[Picture]) -> Mapping[str, Any]:
    """The columns from which a JSON row in any folder gives these pictures again."""
    images = [
        one.path or {"bytes": base64.b64encode(one.content or b"").decode()}
        for one in pictures
        if one.path or one.content
    ]
    names = [one.name for one in pictures if one.name is not None]
    found: dict[str, Sequence[Any]] = {"image" if len(images) == 1 else "images": images}
    found["image_id"] = names
    return {name: cell[0] if len(cell) == 1 else cell for name, cell in found.items() if cell}


@cache
def _file_digest(path: Path, _size: int, _modified: int) -> str:
    """Remembered while the file stays as it is, since a command may read its data again."""
    content = read_image_file(path)
    require_whole(content)
    return xxhash.xxh3_128_hexdigest(content)


def _listed(cell: Any) -> Any:
    """Parse a list that a table holds as text, but not a file name that opens with a bracket."""
    is_list = isinstance(cell, str) and cell.lstrip()[:1] + cell.rstrip()[-1:] in ("[]", "{}")
    return cells.structure(cell) if is_list else cell


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, bytes):
        return not cell
    return cells.is_unscored(cell) or str(cell).lower() == "nan"


def _name(value: Any) -> str:
    """pandas turns a column of whole numbers into floats once one is missing."""
    return cells.text(int(value) if isinstance(value, float) and value % 1 == 0 else value).strip()


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text + "==")
    except ValueError:
        raise CellError(f"{quote(text)} is not valid Base64. Encode the image again.") from None
