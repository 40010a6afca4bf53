"""Writes that either finish or leave the old contents in place."""

import errno
import json
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import psutil

from upweight.errors import UserError

Place = str | os.PathLike[str]


def expanded(place: Place) -> Path:
    """The path, with a leading ~ or ~USER replaced by that home folder."""
    try:
        return Path(place).expanduser()
    except RuntimeError:
        raise UserError(
            f"{place} begins with the home of an unknown user. "
            f"Write ~/ for your own, or ./{place} for a name that begins with ~."
        ) from None


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which replaces `path` on success.

    What the old folder holds under other names stays, since a user may have put it there.
    """
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            flush_to_disk(scratch)
            _replace(path, scratch)
    finally:
        _remove(scratch)


def _replace(path: Path, new: Path) -> None:
    """A folder cannot be renamed over another, so the old one is moved aside first."""
    if not (path.is_dir() and new.is_dir()):
        new.replace(path)
    elif not any(path.iterdir()):  # It stays, since it may be the working folder or a mount.
        for entry in list(new.iterdir()):
            shutil.move(entry, path)
    else:
        _carry_over(path, new)
        old = path.rename(path.with_name(f".{path.name}.old.{os.getpid()}.partial"))
        try:
            new.rename(path)
        except BaseException:
            old.rename(path)
            raise
        _remove(old)


def _carry_over(old: Path, new: Path) -> None:
    """Hard-link, or else copy, what only `old` holds. Unlike a move, it survives a kill."""
    for entry in old.iterdir():
        target = new / entry.name
        if entry.is_dir() and not entry.is_symlink() and not target.is_file():
            target.mkdir(exist_ok=True)
            _carry_over(entry, target)
        elif not target.exists():
            try:
                os.link(entry, target, follow_symlinks=False)
            except (OSError, NotImplementedError):
                shutil.copy2(entry, target, follow_symlinks=False)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explain a full disk. Some libraries report it only in the text of their own errors."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if not any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            raise
        final = re.sub(r"\.([^/]+)\.\d+\.partial", r"\1", str(path))
        raise UserError(
            f"The disk is full, so {final} could not be written. Earlier files are intact. "
            "Free some space and repeat the command, with --resume if it is train."
        ) from error


def flush_to_disk(path: Path) -> None:
    """fsync a file, or every file in a folder. Weights also get the usual permissions."""
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        if ".safetensors" in file.name and not file.is_symlink():  # Written with mode 600.
            file.chmod(_usual_mode(file.parent))
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())


def _usual_mode(folder: Path) -> int:
    """The mode of a new file. Reading the umask would change it for every thread."""
    probe = folder / f".mode.{os.getpid()}.partial"
    probe.touch()
    mode = probe.stat().st_mode
    probe.unlink()
    return stat.S_IMODE(mode)


def remove_partial(folder: Path) -> None:
    """Clear away what a killed process left half written. The folder must be the caller's alone."""
    for scratch in folder.glob(".*.[0-9]*.partial"):
        _remove(scratch)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


@contextmanager
def created(path: Path) -> Iterator[Path]:
    """Like `atomic`, but never replaces what has appeared at `path` while the work went on."""
    target = path.resolve()
    for left in target.parent.glob(".*.partial"):
        writer = re.fullmatch(rf"\.{re.escape(target.name)}\.(\d{{1,9}})\.partial", left.name)
        # Its writer was killed. In a container, this process may have got the same id.
        if writer and (int(writer[1]) == os.getpid() or not psutil.pid_exists(int(writer[1]))):
            _remove(left)
    with atomic(target) as scratch:
        yield scratch
        require_unused(path)


@contextmanager
def new_text_file(path: Path) -> Iterator[TextIO]:
    with created(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        yield file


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
