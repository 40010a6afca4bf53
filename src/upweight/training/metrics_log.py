"""metrics.jsonl, and the trackers that mirror it."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from upweight.errors import UserError
from upweight.runtime.files import flush_to_disk, write_text, writing
from upweight.runtime.processes import first_only

log = logging.getLogger(__name__)


def check_trackers(names: Sequence[str]) -> None:
    installed = {str(tracker) for tracker in get_available_trackers()}
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise UserError(
                f"Unknown tracker {name!r}. Choose from {sorted(LOGGER_TYPE_TO_CLASS)}."
            )
        if name not in installed:
            raise UserError(f"The tracker {name} is not installed: pip install {name}")


class MetricsLog:
    """Appends rows to the file and to the trackers. Only the first process writes."""

    def __init__(self, folder: Path, trackers: Sequence[str] = ()) -> None:
        self._path = folder / "metrics.jsonl"
        self._tracker_names = trackers
        self._trackers: list[Any] = []
        self._rows: list[dict[str, Any]] = []

    @first_only
    def open(self, kept_rows: int, config: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Start after the rows that a checkpoint accounts for, and return those."""
        lines = self._path.read_bytes().splitlines() if self._path.exists() else []
        with suppress(ValueError):  # The rows before a damaged one still count.
            for line in lines[:kept_rows]:
                self._rows.append(json.loads(line))
        if lost := kept_rows - len(self._rows):
            log.warning("%s has lost %d rows, so the report will lack them.", self._path, lost)
        write_text(self._path, "".join(json.dumps(row) + "\n" for row in self._rows))
        self._trackers = [_start(name, self._path.parent, config) for name in self._tracker_names]
        return list(self._rows)

    @first_only
    def add(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the row as it was written."""
        finite = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in row.items()
        }
        self._rows.append(finite)
        with writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")
        numbers = {name: value for name, value in finite.items() if isinstance(value, int | float)}
        for tracker in self._trackers:
            tracker.log(numbers, step=row["step"])
        return finite

    @first_only
    def commit(self) -> int:
        """Make sure that the rows so far outlive a power cut, and count them."""
        with writing(self._path):
            flush_to_disk(self._path)
        return len(self._rows)

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.finish()


def _start(name: str, folder: Path, config: Mapping[str, Any]) -> Any:
    kind = LOGGER_TYPE_TO_CLASS[name]
    tracker = kind(name, folder) if kind.requires_logging_directory else kind("upweight")
    tracker.start()
    scalars = int | float | str
    tracker.store_init_configuration(
        {key: value if isinstance(value, scalars) else str(value) for key, value in config.items()}
    )
    return tracker
