"""`prepare`: a public data set's own files to train.jsonl, val.jsonl and test.jsonl."""

import logging
import os
from pathlib import Path
from typing import Any

import yaml

from upweight.files import Place, created, require_unused
from upweight.settings.commands import PrepareSettings
from upweight.settings.data import ReadSettings
from upweight.tasks.registry import get_task
from upweight.tasks.source import Source
from upweight.tasks.splitting import Prepared, split_rows

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "prepared.yaml"


def prepare(task: str, source: Place, out: Place, **options: Any) -> Path:
    """Convert a public data set for a task, and return the folder of its splits."""
    settings = PrepareSettings.parse({"out": out, **options})
    declared, seed, limit = get_task(task), settings.seed, settings.limit
    folder = Path(settings.out).expanduser()
    require_unused(folder)
    reading = ReadSettings.parse({"encoding": settings.encoding})
    files = Source(os.fspath(source), seed, settings.tokenizer, reading)
    prepared = split_rows(declared.converter(files), seed, limit)
    prepared.dropped.update(files.skipped)
    origin = {"task": declared.name, "source": os.fspath(source), "seed": seed, "limit": limit}
    _write(prepared, folder, origin)

    for reason, count in prepared.dropped.most_common():
        log.info("Dropped %s: %s.", _rows(count), reason)
    for name, lines in prepared.files.items():
        log.info("Wrote %s to %s.", _rows(len(lines)), folder / name)
    return folder


def _write(prepared: Prepared, folder: Path, origin: dict[str, object]) -> None:
    manifest = {
        "format_version": FORMAT_VERSION,
        **origin,
        "rows": {name: len(lines) for name, lines in prepared.files.items()},
        "dropped": dict(prepared.dropped),
    }
    with created(folder) as scratch:
        for name, lines in prepared.files.items():
            path = scratch / name
            path.parent.mkdir(parents=True, exist_ok=True)
            # A lone surrogate, which UTF-8 cannot hold, goes back to its JSON escape.
            with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
                file.writelines(f"{line}\n" for line in lines)
        (scratch / MANIFEST).write_text(yaml.safe_dump(manifest, sort_keys=False), encoding="utf-8")


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
