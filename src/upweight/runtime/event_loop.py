"""One event loop for all users' async tools and rewards, since clients and locks bind to it."""

import asyncio
import ctypes
import functools
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from upweight.runtime.processes import use_own_device

_MOST_THREADS = 1024
"""For `asyncio.to_thread`. A few calls that hang would fill the default pool permanently."""
_BRIEFLY, _PATIENTLY = 0.2, 5.0

_lock = threading.Lock()


def event_loop() -> asyncio.AbstractEventLoop:
    """It has a thread of its own, since a notebook's main thread already runs a loop."""
    with _lock:  # Without it, two threads that come first could each start a loop.
        return _started()[0]


def unblock(spared: Collection[asyncio.Task[Any]]) -> None:
    """Stop a coroutine that blocks the loop without awaiting, unless it is one of `spared`.

    One that is blocked in C cannot be stopped, so it keeps the old loop and a new one is made.
    """
    with _lock:
        loop, thread = _started()
        holder = asyncio.current_task(loop)
        if holder in spared:
            return
        loop.call_soon_threadsafe((responded := threading.Event()).set)

        def is_blocked_after(seconds: float) -> bool:
            return not responded.wait(seconds) and asyncio.current_task(loop) is holder

        if is_blocked_after(_BRIEFLY):
            raise_exit_in(thread)
            if is_blocked_after(_PATIENTLY):
                _started.cache_clear()


def raise_exit_in(thread: threading.Thread) -> None:
    """Raise SystemExit in the thread, as soon as it next runs Python code."""
    identity = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(SystemExit))


@functools.cache
def _started() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(_MOST_THREADS, initializer=use_own_device))

    def run() -> None:
        use_own_device()
        while True:
            with suppress(SystemExit):  # A task's SystemExit would end the loop.
                loop.run_forever()

    thread = threading.Thread(target=run, name="upweight-async", daemon=True)
    thread.start()
    return loop, thread
