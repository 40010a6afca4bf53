"""metrics.jsonl, and the trackers that mirror it."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from upweight.evaluation.records import Output
from upweight.run import Run
from upweight.runtime.files import flush_to_disk, write_text, writing
from upweight.runtime.processes import first_only
from upweight.runtime.terminal import counted
from upweight.training.trackers import Trackers

log = logging.getLogger(__name__)


class MetricsLog:
    """Appends rows to the file and to the trackers. Only the first process writes."""

    def __init__(self, folder: Path, trackers: Trackers) -> None:
        self._path = folder / "metrics.jsonl"
        self._trackers = trackers
        self._count = 0

    @first_only
    def open(self, kept_rows: int, config: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Start after the rows that a checkpoint accounts for, and return those."""
        rows = Run(self._path.parent).metrics[:kept_rows]
        self._count = len(rows)
        if lost := kept_rows - len(rows):
            log.warning("%s has lost %s, which the report needs.", self._path, counted(lost, "row"))
        write_text(self._path, "".join(json.dumps(row) + "\n" for row in rows))
        self._trackers.start(config)
        return rows

    @first_only
    def add(self, row: Mapping[str, Any], samples: Sequence[Output] = ()) -> dict[str, Any]:
        """Returns the row as it was written. `samples` are for the trackers."""
        finite = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in row.items()
        }
        self._count += 1
        with writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")
        self._trackers.log(finite, samples)
        return finite

    @first_only
    def commit(self) -> int:
        """Flush the rows so far to disk, and return their count."""
        with writing(self._path):
            flush_to_disk(self._path)
        return self._count

    def close(self) -> None:
        self._trackers.finish()
