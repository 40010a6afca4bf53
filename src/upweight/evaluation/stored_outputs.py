"""An `Output` as a row of JSON. An image that has no file of its own is kept beside the rows."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from upweight.data.records import Picture
from upweight.data.rows import jsonable
from upweight.evaluation.records import Output, ScoredSentence
from upweight.runtime.files import atomic

_RARE = ("episode", "seen", "failed")
"""Stored only where they are set."""


def stored_output(output: Output, folder: Path) -> dict[str, Any]:
    """JSON has no NaN, so a failed measurement is stored as null."""
    row = asdict(output) | {"images": [_stored(image, folder) for image in output.images]}
    return jsonable({name: value for name, value in row.items() if value or name not in _RARE})


def restored_output(row: Mapping[str, Any], folder: Path) -> Output:
    """Raises TypeError for a row of another form."""
    fields = {**row}
    fields["sentences"] = tuple(ScoredSentence(**one) for one in fields.get("sentences", ()))
    fields["images"] = tuple(_restored(folder, **one) for one in fields.get("images", ()))
    return Output(**fields)


def _stored(image: Picture, folder: Path) -> dict[str, str | None]:
    path = image.path
    if path is None and image.content is not None:
        path = f"images/{image.digest}"
        if not (folder / path).exists():
            with atomic(folder / path) as partial:
                partial.write_bytes(image.content)
    return {"digest": image.digest, "path": path, "name": image.name}


def _restored(folder: Path, digest: str, path: str | None, name: str | None) -> Picture:
    return Picture(digest, path and str(folder.absolute() / path), name=name)
