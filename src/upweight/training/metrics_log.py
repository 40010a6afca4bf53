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
from upweight.training.trackers import Trackers

log = logging.getLogger(__name__)


class MetricsLog:
    """Appends rows to the file and to the trackers. Only the first process writes."""

    def __init__(self, folder: Path, trackers: Trackers) -> None:
        self._path = folder / "metrics.jsonl"
        self._trackers = trackers
        self._rows: list[dict[str, Any]] = []

    @first_only
    def open(self, kept_rows: int, config: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Start after the rows that a checkpoint accounts for, and return those."""
        self._rows = Run(self._path.parent).metrics[:kept_rows]
        if lost := kept_rows - len(self._rows):
            log.warning("%s has lost %d rows, so the report will lack them.", self._path, lost)
        write_text(self._path, "".join(json.dumps(row) + "\n" for row in self._rows))
        self._trackers.start(config)
        return list(self._rows)

    @first_only
    def add(self, row: Mapping[str, Any], samples: Sequence[Output] = ()) -> dict[str, Any]:
        """Returns the row as it was written. `samples` are for the trackers."""
        finite = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in row.items()
        }
        self._rows.append(finite)
        with writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")
        self._trackers.log(finite, samples)
        return finite

    @first_only
    def commit(self) -> int:
        """Make sure that the rows so far outlive a power cut, and count them."""
        with writing(self._path):
            flush_to_disk(self._path)
        return len(self._rows)

    def close(self) -> None:
        self._trackers.finish()
