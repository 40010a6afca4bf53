"""Keeping two commands from writing the same output."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from upweight.errors import UserError

LOCK = ".lock"


class LockedError(UserError):
    """Another process holds the lock."""


@contextmanager
def locked(lock: Path, message: str) -> Iterator[None]:
    """Hold the file `lock`, or fail at once with `message`."""
    try:
        held = FileLock(lock, blocking=False).acquire()
    except Timeout:
        raise LockedError(message) from None
    with held:
        yield
