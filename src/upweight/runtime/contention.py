"""Seeing what a call waits for, so that time spent behind other calls is not counted as its own."""

import asyncio
import linecache
import os
import re
import sys
import threading
import traceback
from contextlib import suppress
from types import FrameType
from typing import Any

import psutil

_TAKES_TURNS = re.compile(r"(^|\.)acquire$|^Queue\.get$")
_TAKES_LOCK = re.compile(r"^\s*with |\.acquire\(")


def task_is_queued(task: asyncio.Task[Any]) -> bool:
    """Whether it waits for a semaphore, a lock, a rate limiter or a pool's queue."""
    awaited: Any = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        if _takes_turns(frame):
            return True
        awaited = awaited.cr_await
    return False


def thread_is_queued(thread: threading.Thread) -> bool:
    """As `task_is_queued`. A lock written in C has no frame, so only the source line shows it."""
    if not (top := sys._current_frames().get(thread.ident or 0)):
        return False
    line = linecache.getline(top.f_code.co_filename, top.f_lineno or 0)
    stack = (frame for frame, _ in traceback.walk_stack(top))
    return bool(_TAKES_LOCK.search(line)) or any(map(_takes_turns, stack))


def subprocesses_per_core() -> float:
    """How many of this process's descendants want each core now."""
    running = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):  # It has ended meanwhile.
            running += child.status() == psutil.STATUS_RUNNING
    return running / (os.cpu_count() or 1)


def _takes_turns(frame: FrameType) -> bool:
    return bool(_TAKES_TURNS.search(frame.f_code.co_qualname))
