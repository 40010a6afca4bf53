"""Keeping two commands from writing the same output."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from upweight.errors import UserError
from upweight.runtime.files import require_unused

LOCK = ".lock"


class LockedError(UserError):
    """Another process holds the lock."""


@contextmanager
def locked(lock: Path, message: str) -> Iterator[None]:
    """Hold the file `lock`, or fail at once with `message`."""
    if lock.is_file() and lock.stat().st_size:  # Ours are empty, and locking may empty a file.
        raise UserError(f"{lock} is another program's file. Move it, or choose another --out.")
    try:
        held = FileLock(lock, blocking=False).acquire()
    except Timeout:
        raise LockedError(message) from None
    with held:
        yield


def require_unclaimed(folder: Path) -> None:
    """Like `require_unused`, but allows the lock file that a run killed at its start leaves."""
    if [(entry.name, entry.lstat().st_size) for entry in folder.glob("*")] != [(LOCK, 0)]:
        require_unused(folder)
