"""JSON lines."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from upweight.runtime.files import json_line, write_text

Row = dict[str, Any]


def read(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write(path: Path, rows: Iterable[Row]) -> None:
    write_text(path, "".join(map(json_line, rows)))
