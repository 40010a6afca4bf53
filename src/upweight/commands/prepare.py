"""`prepare`: a public data set's own files to train.jsonl, val.jsonl and test.jsonl."""

import logging
from pathlib import Path
from typing import Any

import yaml

from upweight.data.reading.locations import MANIFEST
from upweight.errors import UserError
from upweight.runtime.files import Place, created, require_unused
from upweight.runtime.terminal import counted
from upweight.settings.base import flag
from upweight.settings.commands import SourceSettings
from upweight.tasks.registry import TASKS, get_task
from upweight.tasks.source import TaskSource
from upweight.tasks.splitting import Prepared, split_rows

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def prepare(task: str, source: Place, out: Place, **options: Any) -> Path:
    """Convert a public data set for a task, and return the folder of its splits."""
    return prepare_from(SourceSettings.parse({"task": task, "data": source, "out": out, **options}))


def prepare_from(settings: SourceSettings, dry_run: bool = False) -> Path:
    task, seed, limit = get_task(settings.task), settings.seed, settings.limit
    check_options(settings)
    folder = Path(settings.out).expanduser()
    if not dry_run:
        require_unused(folder)
    files = TaskSource(settings.data, settings)
    prepared = split_rows(task.converter(files), seed, limit)
    prepared.dropped.update(files.skipped)
    origin = {"task": task.name, "source": settings.data, "seed": seed, "limit": limit}
    if not dry_run:
        _write(prepared, folder, origin | settings.model_dump(include=set(task.options)))

    for reason, count in prepared.dropped.most_common():
        log.info("Dropped %s: %s.", counted(count, "row"), reason)
    verb = "Would write" if dry_run else "Wrote"
    for name, lines in prepared.files.items():
        log.info("%s %s to %s.", verb, counted(len(lines), "row"), folder / name)
    return folder


def check_options(settings: SourceSettings) -> None:
    task = get_task(settings.task)
    foreign = {key for other in TASKS.values() for key in other.options} - set(task.options)
    if refused := sorted(foreign & settings.model_fields_set):
        raise UserError(f"The task {task.name} does not take {flag(refused[0])}. Leave it out.")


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
