"""Running users' Python: a file, for what FILE.py:NAME names in it, and coroutines."""

import asyncio
import functools
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from upweight.errors import UserError
from upweight.runtime.cache import digest

UNSAVED = "python:"
"""Marks, in saved settings, an object that no file defines."""


def run_file(path: Path) -> ModuleType:
    """Once for all its names, and again only if it has been edited."""
    return _run(path, path.read_bytes())


@functools.cache
def _run(path: Path, source: bytes) -> ModuleType:
    name = f"upweight_user_{digest(path)[:12]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the files beside it
    try:
        # Compiled afresh: a stale .pyc could disagree with the source that keys the cache.
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise UserError(f"Running {path} raised {error!r}. Mend that file.") from error
    return module


class LoopThread(NamedTuple):
    """An event loop, and the thread that runs it."""

    loop: asyncio.AbstractEventLoop
    thread: threading.Thread


@functools.cache
def event_loop() -> LoopThread:
    """One lasting loop, since async clients bind to theirs. Its own thread suits notebooks."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="upweight-async", daemon=True)
    thread.start()
    return LoopThread(loop, thread)
