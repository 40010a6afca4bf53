"""Calling users' rewards and tools, so that one that raises, exits or hangs harms nothing else."""

import asyncio
import inspect
import linecache
import math
import os
import re
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import psutil

from upweight.runtime.event_loop import event_loop, raise_exit_in, unblock
from upweight.runtime.interrupts import interruptible, is_main_thread
from upweight.runtime.processes import use_own_device
from upweight.runtime.user_code import process_state_kept

_TICK = 0.005
"""Seconds between polls: the interpreter's interval for switching threads."""
_MOST_LIMITS = 20
"""If no call returns for this many time limits, all are given up, however they spent the time."""
_QUEUEING_FUNCTION = re.compile(r"(^|\.)acquire$|^Queue\.get$")
_LOCKING_LINE = re.compile(r"^\s*with |\.acquire\(")


class CallResult(NamedTuple):
    """What a call returned, or else how it failed."""

    value: Any = None
    error: str = ""
    timed_out: bool = False
    raised: BaseException | None = None


class CallThread:
    """A thread that makes calls in order. Database handles must stay in one thread."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.thread = threading.Thread(
            target=_serve, args=[self._jobs], name="upweight-calls", daemon=True
        )
        self.thread.start()
        self.is_lost = False
        """Whether it was interrupted, and so may never take another job."""
        weakref.finalize(self, self._jobs.put, None)

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def interrupt(self) -> None:
        """Stop the Python code that it runs, which would otherwise slow the whole run."""
        self.is_lost = True
        raise_exit_in(self.thread)


class _Call:
    """One call in flight. A coroutine that it returns goes on in the shared event loop."""

    def __init__(
        self,
        thread: CallThread | None,
        function: Callable[[], Any],
        read: Callable[[Any], Any],
        returned: "SimpleQueue[tuple[_Call, CallResult]]",
    ) -> None:
        self._thread, self._function, self._read, self._returned = thread, function, read, returned
        self.name = getattr(getattr(function, "func", function), "__name__", "")
        self.seconds = 0.0
        """Time counted against its limit."""
        self.future: Future[None] | None = None
        self.task: asyncio.Task[Any] | None = None
        self._awaitables: list[Awaitable[Any]] = []
        """The coroutine that the function returned, until an event loop starts it."""
        self._has_begun = self._is_abandoned = False

    def start(self) -> None:
        self._thread.submit(self._run) if self._thread else self._run()

    def abandon(self) -> None:
        self._is_abandoned = True
        if self.future:
            self.future.cancel()
        elif self._thread:
            self._thread.interrupt()

    def schedule(self) -> None:
        """Submit its coroutine to the current event loop, unless one has started it."""
        if self._awaitables and not self._is_abandoned:
            self.future = asyncio.run_coroutine_threadsafe(self._await(), event_loop())

    def is_queued(self) -> bool:
        """Whether it waits for a semaphore, a lock, a rate limiter or a pool's queue."""
        frames = []
        if self.task:
            awaited: Any = self.task.get_coro()
            while frame := getattr(awaited, "cr_frame", None):
                frames.append(frame)
                awaited = awaited.cr_await
        elif self._thread and not self.future:
            if not (top := sys._current_frames().get(self._thread.thread.ident or 0)):
                return False
            # A lock written in C has no frame, so only the source line shows it.
            if _LOCKING_LINE.search(linecache.getline(top.f_code.co_filename, top.f_lineno or 0)):
                return True
            frames = [frame for frame, _ in traceback.walk_stack(top)]
        return any(_QUEUEING_FUNCTION.search(frame.f_code.co_qualname) for frame in frames)

    def is_held_up(self) -> bool:
        """Whether its thread or its loop is busy with something else."""
        if self.task:
            return asyncio.current_task(self.task.get_loop()) not in (None, self.task)
        return bool(self.future) or not self._has_begun

    def _run(self) -> None:
        self._has_begun = True
        try:
            value = self._function()
            if not inspect.isawaitable(value):
                return self._returned.put((self, CallResult(self._read(value))))
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and is_main_thread():
                raise
            return self._fail(error)
        self._awaitables.append(value)
        return self.schedule()

    async def _await(self) -> None:
        if not self._awaitables:
            return
        awaitable, self.task = self._awaitables.pop(), asyncio.current_task()
        try:
            self._returned.put((self, CallResult(self._read(await awaitable))))
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        result = CallResult(error=f"{type(error).__name__}: {error}", raised=error)
        self._returned.put((self, result))


class _Clock:
    """Times each call, leaving out the time that it spends waiting for the other calls."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._quiet = self._stalled = 0.0
        """The seconds since any call returned, and since any was last seen working."""

    def overdue(
        self, calls: Collection[_Call], elapsed: float, ticks: int, any_returned: bool
    ) -> list[_Call]:
        """`ticks` is how many sleeps this thread completed in the `elapsed` seconds."""
        queued = {call for call in calls if call.is_queued()}
        working = [call for call in calls if call not in queued and not call.is_held_up()]
        if any_returned:
            self._quiet = self._stalled = 0.0
            # Calls may be queued in a server, out of sight. A return shows progress, so their
            # clocks restart, except for a tool whose queue can be seen.
            seen = {call.name for call in queued}
            for call in calls:
                call.seconds *= call.name in seen
        self._quiet += elapsed
        self._stalled = 0.0 if working else self._stalled + elapsed
        if self._stalled >= self._limit or self._quiet >= _MOST_LIMITS * self._limit:
            return list(calls)
        if len(working) > 1:
            # Threads that compute delay the ticks as much as they delay each other.
            share = ticks * _TICK / max(subprocesses_per_core(), 1.0)
            elapsed = max(share, elapsed / len(working))
        for call in working:
            call.seconds += elapsed
        return [call for call in working if call.seconds >= self._limit]


def call_all(
    jobs: Sequence[tuple[CallThread | None, Callable[[], Any]]],
    timeout: float | None,
    read: Callable[[Any], Any] = lambda value: value,
) -> list[CallResult]:
    """A job without a thread runs in this thread. A thread whose job timed out is lost.

    `timeout` limits each call's own time. `read` gets each value at once, so that large ones
    need not all be held.
    """
    returned: SimpleQueue[tuple[_Call, CallResult]] = SimpleQueue()
    calls = [_Call(thread, function, read, returned) for thread, function in jobs]
    pending: set[_Call] = set()
    with process_state_kept():
        try:
            with interruptible() as check:
                for call in calls:
                    pending.add(call)
                    call.start()
                results = _wait(pending, returned, timeout or math.inf, check)
        finally:
            while not returned.empty():
                pending.discard(returned.get()[0])
            _give_up(list(pending), pending)
    timed_out = CallResult(error=f"no result within {timeout or 0:g} s", timed_out=True)
    return [results.get(call, timed_out) for call in calls]


def _wait(
    pending: set[_Call],
    returned: SimpleQueue[tuple[_Call, CallResult]],
    limit: float,
    check: Callable[[], None],
) -> dict[_Call, CallResult]:
    """Empties `pending`. A call that timed out has no result."""
    results: dict[_Call, CallResult] = {}
    clock, period = _Clock(limit), min(max(limit / 20, 0.05), 1.0)
    while pending:
        began, ticks, before = time.monotonic(), 0, len(results)
        while pending and (elapsed := time.monotonic() - began) < period:
            check()
            try:
                call, result = returned.get(timeout=_TICK if len(pending) > 1 else 10 * _TICK)
            except Empty:
                ticks += 1
                continue
            if call in pending:
                pending.remove(call)
                results[call] = result
        if pending:
            _give_up(clock.overdue(pending, elapsed, ticks, len(results) > before), pending)
    return results


def _give_up(late: Sequence[_Call], pending: set[_Call]) -> None:
    pending.difference_update(late)
    for call in late:
        call.abandon()
    if any(call.future for call in late):
        loop = event_loop()
        unblock(spared=[call.task for call in pending if call.task])
        if event_loop() is not loop:
            for call in pending:
                call.schedule()


def subprocesses_per_core() -> float:
    """How many of this process's descendants want each core now."""
    running = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):  # It has ended meanwhile.
            running += child.status() == psutil.STATUS_RUNNING
    return running / (os.cpu_count() or 1)


def _serve(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    use_own_device()
    with suppress(SystemExit):  # An interrupt may come just before or after the call it is for.
        while job := jobs.get():
            job()
            del job  # It may refer to an environment, which would keep this thread alive.
