"""Calling users' rewards and tools, so that one that raises, exits or hangs harms nothing else."""

import asyncio
import ctypes
import inspect
import math
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, NamedTuple

from upweight.runtime.interrupts import interruptible, is_main_thread
from upweight.runtime.user_code import event_loop, process_state_kept

_LOOP_PATIENCE = 5.0
_CHECK_SECONDS = 0.1


class CallResult(NamedTuple):
    """What a call returned, or else how it failed."""

    value: Any = None
    error: str = ""
    timed_out: bool = False
    raised: BaseException | None = None


class CallThread:
    """A thread that makes calls in order. An environment keeps one, as a database handle needs."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(
            target=_serve, args=[self._jobs], name="upweight-calls", daemon=True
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

    def __init__(self, thread: CallThread | None, function: Callable[[], Any]) -> None:
        self._thread, self._function = thread, function
        self.done: Future[CallResult] = Future()
        self.task: Future[None] | None = None

    def start(self) -> None:
        self._thread.submit(self._run) if self._thread else self._run()

    def abandon(self) -> None:
        if self.task:
            self.task.cancel()
        elif self._thread:
            self._thread.interrupt()

    def _run(self) -> None:
        try:
            value = self._function()
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and is_main_thread():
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
        self.done.set_result(CallResult(error=f"{type(error).__name__}: {error}", raised=error))


def call_all(
    jobs: Sequence[tuple[CallThread | None, Callable[[], Any]]], timeout: float | None
) -> list[CallResult]:
    """A job without a thread runs in this thread. A thread whose job timed out is lost."""
    calls = [_Call(thread, function) for thread, function in jobs]
    with process_state_kept():
        try:
            with interruptible() as check:
                for call in calls:
                    call.start()
                _wait(calls, timeout or math.inf, check)
        finally:
            late = [call for call in calls if not call.done.done()]
            for call in late:
                call.abandon()
            if any(call.task for call in late):
                _replace_stuck_loop(min(timeout or math.inf, _LOOP_PATIENCE))
    timed_out = CallResult(error=f"no result within {timeout or 0:g} s", timed_out=True)
    return [timed_out if call in late else call.done.result() for call in calls]


def _wait(calls: Sequence[_Call], seconds: float, check: Callable[[], None]) -> None:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        if not wait([call.done for call in calls], min(left, _CHECK_SECONDS)).not_done:
            return
        check()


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
