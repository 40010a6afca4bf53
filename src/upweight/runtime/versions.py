"""The version that every stored format carries, and its one check."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from upweight.errors import UserError


class NewerFormatError(UserError):
    """A file that a later upweight wrote. It must not be treated as damaged."""


def check_version(record: Mapping[str, Any], supported: int, path: Path) -> None:
    """A record without a version, such as a judge's reply written by hand, passes."""
    if isinstance(found := record.get("format_version"), int | float) and found > supported:
        raise NewerFormatError(
            f"{path} was written by a newer upweight: it has format {found}, and this one reads "
            f"up to {supported}. Upgrade to read it."
        )


def read_versioned(path: Path, supported: int, remedy: str, **fields: type) -> dict[str, Any]:
    """A JSON object with a version, and with `fields` of these types."""
    try:
        record = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path}: it is damaged ({error}). {remedy}") from error
    check_version(record, supported, path)
    for name, kind in {"format_version": int, **fields}.items():
        if not isinstance(record.get(name), kind):
            raise UserError(f"Cannot read {path}: it is damaged (no {name}). {remedy}")
    return record
