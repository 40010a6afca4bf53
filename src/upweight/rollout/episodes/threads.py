"""Calling users' code side by side, so that one that raises, exits or hangs harms no other."""

import asyncio
import ctypes
import inspect
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import chdir
from queue import SimpleQueue
from typing import Any, NamedTuple

from upweight.runtime.user_code import event_loop

_LOOP_PATIENCE = 5.0


class CallResult(NamedTuple):
    """What a call returned, or else how it failed."""

    value: Any = None
    error: str = ""
    timed_out: bool = False


class ToolThread:
    """A thread that makes calls in order. An environment keeps one, as a database handle needs."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(
            target=_serve, args=[self._jobs], name="upweight-tools", daemon=True
        )
        self._thread.start()
        weakref.finalize(self, self._jobs.put, None)

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def interrupt(self) -> None:
        """Ends a loop in Python, which would otherwise slow the whole run."""
        _exit_thread(self._thread)


class _Call:
    """One call in flight. A coroutine that it returns goes on in the shared event loop."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self.done: Future[CallResult] = Future()
        self.task: Future[None] | None = None

    def run(self) -> None:
        try:
            value = self._function()
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and _is_main_thread():
                raise
            return self._fail(error)
        if not inspect.isawaitable(value):
            return self.done.set_result(CallResult(value))
        self.task = asyncio.run_coroutine_threadsafe(self._await(value), event_loop().loop)
        return None

    async def _await(self, value: Awaitable[Any]) -> None:
        try:
            self.done.set_result(CallResult(await value))
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self.done.set_result(CallResult(error=f"{type(error).__name__}: {error}"))


def call_all(
    jobs: Sequence[tuple[ToolThread | None, Callable[[], Any]]], timeout: float
) -> list[CallResult]:
    """A job without a thread runs in this thread. A thread whose job timed out is lost."""
    calls = [_Call(function) for _, function in jobs]
    with chdir(os.curdir):  # Whatever folder they change to, the run goes on in its own.
        for (thread, _), call in zip(jobs, calls, strict=True):
            thread.submit(call.run) if thread else call.run()
        late = wait([call.done for call in calls], timeout).not_done
        for (thread, _), call in zip(jobs, calls, strict=True):
            if call.done in late and call.task:
                call.task.cancel()
            elif call.done in late and thread:
                thread.interrupt()
        if any(call.task and call.done in late for call in calls):
            _replace_stuck_loop(min(timeout, _LOOP_PATIENCE))
    timed_out = CallResult(error=f"no result within {timeout:g} s", timed_out=True)
    return [timed_out if call.done in late else call.done.result() for call in calls]


def _serve(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        job()
        del job  # It may hold an environment, and that this thread.


def _replace_stuck_loop(patience: float) -> None:
    """A coroutine that blocks without awaiting holds up every other."""
    loop, thread = event_loop()
    loop.call_soon_threadsafe((responded := threading.Event()).set)
    if not responded.wait(patience):
        _exit_thread(thread)
        event_loop.cache_clear()


def _exit_thread(thread: threading.Thread) -> None:
    identity = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(SystemExit))


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
