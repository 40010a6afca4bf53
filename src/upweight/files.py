"""Writes that either finish or leave the old contents in place."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from upweight.errors import UserError

Place = str | os.PathLike[str]


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which replaces `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        if path.is_dir():
            shutil.rmtree(path)
        scratch.replace(path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


@contextmanager
def created(path: Path) -> Iterator[Path]:
    """Like `atomic`, but never replaces what has appeared at `path` while the work went on."""
    with atomic(path.resolve()) as scratch:
        yield scratch
        require_unused(path)


def json_line(value: Any, indent: int | None = None) -> str:
    """JSON that UTF-8 can hold: only a lone surrogate is escaped."""
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    return text.encode(errors="backslashreplace").decode() + "\n"


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def require_unused(path: Path) -> None:
    """Refuse an output path that already holds something, or that cannot be written."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} already exists. Choose another --out, or remove it first.")
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"Cannot write {path}: {nearest} is not a writable folder.")
